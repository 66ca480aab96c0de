#include "tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>

namespace nb = nanobind;

namespace diffqr {
namespace {

using Tensor = nb::dlpack::dltensor;
using Code = nb::dlpack::dtype_code;

// DLPack 1.x puts this header before the tensor. The older capsule starts with the tensor.
struct VersionedTensor {
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
  Tensor tensor;
};

[[noreturn]] void refuse(size_t index, const char* fault) {
  throw std::invalid_argument("tensor " + std::to_string(index) +
                              " does not fit the plan: " + fault);
}

const Tensor& unwrap(nb::handle capsule, size_t index) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    return *static_cast<Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  }
  const char* name = "dltensor_versioned";
  if (!PyCapsule_IsValid(capsule.ptr(), name)) refuse(index, "it is not an unused DLPack capsule");
  const auto* versioned = static_cast<VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (versioned->major != 1) refuse(index, "its DLPack version is unknown");
  return versioned->tensor;
}

// The host and every GPU can read managed memory. NumPy keeps the label of what it has imported.
bool on_device(const Tensor& tensor, const Gpu* gpu) {
  const int type = tensor.device.device_type;
  if (type == nb::device::cuda_managed::value) return true;
  if (gpu) return type == nb::device::cuda::value && tensor.device.device_id == gpu->index();
  return type == nb::device::cpu::value || type == nb::device::cuda_host::value ||
         type == nb::device::rocm_host::value;
}

bool has_type(const Tensor& tensor, Code code, size_t bytes) {
  return tensor.dtype == nb::dlpack::dtype{uint8_t(code), uint8_t(8 * bytes), 1};
}

// The stride of an axis of length 1 means nothing, and producers differ in what they report.
// Strides are compared as addresses wrap, because CuPy divides negative ones as unsigned numbers.
bool has_strides(const Tensor& tensor, const std::vector<int64_t>& strides) {
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; dense *= tensor.shape[axis--]) {
    const int64_t stride = tensor.strides ? tensor.strides[axis] : dense;
    if (tensor.shape[axis] > 1 && (uint64_t(stride) - strides[axis]) * (tensor.dtype.bits / 8))
      return false;
  }
  return true;
}

void check_operand(const Plan& plan, const Tensor& tensor, const void* address, size_t index) {
  const auto& [shape, strides] = plan.operands[index];
  const bool complex = plan.dtype == Dtype::kComplex64 || plan.dtype == Dtype::kComplex128;
  const size_t bytes = item_size(plan.dtype);
  if (!has_type(tensor, complex ? Code::Complex : Code::Float, bytes)) refuse(index, "wrong dtype");
  if (!std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.ndim)) {
    refuse(index, "wrong shape");
  }
  if (std::count(shape.begin(), shape.end(), 0)) return;
  if (!has_strides(tensor, strides)) refuse(index, "wrong strides");
  if (!address) refuse(index, "it has no memory");
  if (reinterpret_cast<uintptr_t>(address) % bytes) refuse(index, "misaligned elements");
}

void check_workspace(const Plan& plan, const Tensor& tensor, const void* address, size_t index) {
  if (!address || !has_type(tensor, Code::UInt, 1) || tensor.ndim != 1 ||
      !has_strides(tensor, {1}) || tensor.shape[0] < int64_t(plan.workspace)) {
    refuse(index, "the workspace must be a dense uint8 vector of the plan's size");
  }
}

}  // namespace

std::vector<void*> checked_addresses(const Plan& plan, const nb::list& capsules) {
  const size_t count = plan.operands.size() + (plan.workspace > 0);
  if (capsules.size() != count) {
    throw std::invalid_argument("the plan takes " + std::to_string(count) + " tensors, got " +
                                std::to_string(capsules.size()));
  }
  std::vector<void*> addresses(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = unwrap(capsules[i], i);
    if (!on_device(tensor, plan.gpu.get())) refuse(i, "wrong device");
    addresses[i] = static_cast<char*>(tensor.data) + tensor.byte_offset;
    (i < plan.operands.size() ? check_operand : check_workspace)(plan, tensor, addresses[i], i);
  }
  return addresses;
}

}  // namespace diffqr
