// Runs plans for XLA, whose buffers exist only inside a compiled program.
#pragma once

#include <nanobind/nanobind.h>

namespace diffqr {

// Adds ffi_handler() and ffi_version() to the module.
void define_ffi(nanobind::module_& module);

}  // namespace diffqr
