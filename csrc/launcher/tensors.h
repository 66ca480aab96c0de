// Reads DLPack capsules, and checks their tensors against a plan.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "plan.h"

namespace diffqr {

using Tensor = nanobind::dlpack::dltensor;

// The capsule is borrowed, so its producer still frees it. `index` names it in errors.
const Tensor& unwrap(nanobind::handle capsule, size_t index);

// Whether a kernel can address the elements where they lie.
bool is_readable(const Tensor& tensor);

// The stride of an axis in bytes. It is 0 where that axis has at most one element, since producers
// differ in what they report there.
uint64_t byte_stride(const Tensor& tensor, int axis);

// Runs the plan on its operands and then its workspace, without the GIL.
// Throws std::invalid_argument for anything that the plan was not made for.
void run_checked(const Plan& plan, const std::vector<nanobind::object>& capsules, uintptr_t stream,
                 int threads);

}  // namespace diffqr
