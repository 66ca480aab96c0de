// Checks DLPack tensors against a plan.
#pragma once

#include <nanobind/nanobind.h>

#include "plan.h"

namespace diffqr {

// The addresses that Plan::run takes. Capsules are borrowed, so their producers still free them.
// Throws std::invalid_argument for anything that the plan was not made for.
std::vector<void*> checked_addresses(const Plan& plan, const nanobind::list& capsules);

}  // namespace diffqr
