#include "tensors.h"

#include <algorithm>
#include <stdexcept>

#include "gil.h"

namespace nb = nanobind;

namespace diffqr {
namespace {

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

// The host and every GPU can read managed memory. NumPy keeps the label of what it has imported.
bool on_device(const Tensor& tensor, const Gpu* gpu) {
  const int type = tensor.device.device_type;
  if (type == nb::device::cuda_managed::value) return true;
  if (gpu) return type == nb::device::cuda::value && tensor.device.device_id == gpu->index();
  return type == nb::device::cpu::value || type == nb::device::cuda_host::value ||
         type == nb::device::rocm_host::value;
}

void* address(const Tensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

bool is_empty(const Tensor& tensor) {
  return std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0;
}

bool has_type(const Tensor& tensor, Element element) {
  return tensor.dtype == nb::dlpack::dtype{element.code, element.bits, 1};
}

// Axes of length 1 are passed over, so that a vector serves for a matrix of one row or column.
void check_operand(const Operand& operand, const Tensor& tensor, size_t index) {
  const auto& [element, shape, strides] = operand;
  if (!has_type(tensor, element)) refuse(index, "wrong dtype");
  const bool empty = is_empty(tensor);
  bool strided_alike = true;
  size_t expected = 0;
  for (int axis = 0;; ++axis, ++expected) {
    while (axis < tensor.ndim && tensor.shape[axis] == 1) ++axis;
    while (expected < shape.size() && shape[expected] == 1) ++expected;
    if (axis == tensor.ndim && expected == shape.size()) break;
    if (axis == tensor.ndim || expected == shape.size() || tensor.shape[axis] != shape[expected]) {
      refuse(index, "wrong shape");
    }
    strided_alike &= byte_stride(tensor, axis) == uint64_t(strides[expected]) * (element.bits / 8);
  }
  if (!empty && !strided_alike) refuse(index, "wrong strides");
  if (!is_readable(tensor)) refuse(index, tensor.data ? "misaligned elements" : "it has no memory");
}

void check_workspace(const Plan& plan, const Tensor& tensor, size_t index) {
  if (!tensor.data || !has_type(tensor, {Element::kUnsigned, 8}) || tensor.ndim != 1 ||
      byte_stride(tensor, 0) != 1 || tensor.shape[0] < int64_t(plan.workspace)) {
    refuse(index, "the workspace must be a dense uint8 vector of the plan's size");
  }
}

}  // namespace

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

bool is_readable(const Tensor& tensor) {
  const uintptr_t within_element = std::max(tensor.dtype.bits / 8, 1) - 1;
  const bool aligned = !(reinterpret_cast<uintptr_t>(address(tensor)) & within_element);
  return (tensor.data && aligned) || is_empty(tensor);
}

// Strides wrap as addresses do, because CuPy divides negative ones as unsigned numbers.
uint64_t byte_stride(const Tensor& tensor, int axis) {
  if (tensor.shape[axis] <= 1) return 0;
  uint64_t stride = tensor.dtype.bits / 8;
  if (tensor.strides) return stride * tensor.strides[axis];
  while (++axis < tensor.ndim) stride *= tensor.shape[axis];
  return stride;
}

void run_checked(const Plan& plan, const std::vector<nb::object>& capsules, uintptr_t stream,
                 int threads) {
  const size_t count = plan.operands.size() + (plan.workspace > 0);
  if (capsules.size() != count) {
    throw std::invalid_argument("the plan takes " + std::to_string(count) + " tensors, got " +
                                std::to_string(capsules.size()));
  }
  std::vector<void*> addresses(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = unwrap(capsules[i], i);
    if (!on_device(tensor, plan.gpu.get())) refuse(i, "wrong device");
    if (i < plan.operands.size()) {
      check_operand(plan.operands[i], tensor, i);
    } else {
      check_workspace(plan, tensor, i);
    }
    addresses[i] = address(tensor);
  }
  const WithoutGil released;
  plan.run(addresses, reinterpret_cast<void*>(stream), threads);
}

}  // namespace diffqr
