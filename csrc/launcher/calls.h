// The prepared calls of one eager array library.
#pragma once

#include <nanobind/nanobind.h>

namespace diffqr {

// Adds the class Calls to the module. diffqr/core/runtime/_calls.py describes it.
void define_calls(nanobind::module_& module);

}  // namespace diffqr
