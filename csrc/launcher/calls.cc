#include "calls.h"

#include "tensors.h"

namespace nb = nanobind;

namespace diffqr {
namespace {

constexpr size_t kMostCalls = 1024;

class Calls {
 public:
  Calls(nb::dict table, nb::callable admit, nb::callable expose, nb::callable prepare)
      : table_(table), admit_(admit), expose_(expose), prepare_(prepare) {}

  nb::object run(nb::handle key, const nb::tuple& inputs) {
    std::vector<nb::object> capsules;
    capsules.reserve(inputs.size() + 4);
    const nb::object signature = describe(inputs, capsules);
    if (signature.is_none()) return nb::none();
    const nb::object found = find(nb::make_tuple(key, signature), key, inputs);
    if (found.is_none()) return nb::none();

    const auto prepared = nb::cast<nb::tuple>(found);
    const Plan& plan = nb::cast<const Plan&>(prepared[0]);
    const auto makers = nb::cast<nb::tuple>(prepared[1]);
    const size_t count = makers.size() - (plan.workspace > 0);
    const auto outputs = nb::steal<nb::tuple>(PyTuple_New(count));
    for (size_t i = 0; i < makers.size(); ++i) {
      nb::object array = makers[i]();
      capsules.push_back(expose_(array));  // which keeps the workspace alive
      if (i < count) PyTuple_SetItem(outputs.ptr(), i, array.release().ptr());
    }
    run_checked(plan, capsules, ask(prepared[2]), ask(prepared[3]));
    return outputs;
  }

 private:
  // All that a plan depends on, as bytes, or None if a kernel cannot read an input where it lies.
  nb::object describe(const nb::tuple& inputs, std::vector<nb::object>& capsules) const {
    std::vector<uint64_t> words;
    words.reserve(16 * inputs.size());
    for (const nb::handle x : inputs) {
      words.push_back(x.is_none());
      if (x.is_none()) continue;
      nb::object capsule = nb::steal(PyObject_CallFunctionObjArgs(admit_.ptr(), x.ptr(), nullptr));
      if (!capsule.is_valid()) {  // DLPack has no form for it, and libraries differ in the error
        if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
        PyErr_Clear();
        return nb::none();
      }
      if (capsule.is_none()) return nb::none();
      const Tensor& tensor = unwrap(capsule, capsules.size());
      if (!is_readable(tensor)) return nb::none();
      const auto [code, bits, lanes] = tensor.dtype;
      words.insert(words.end(),
                   {uint64_t(lanes) << 16 | bits << 8 | code, uint64_t(tensor.ndim),
                    uint64_t(tensor.device.device_type), uint64_t(tensor.device.device_id)});
      for (int axis = 0; axis < tensor.ndim; ++axis) {
        words.push_back(tensor.shape[axis]);
        words.push_back(byte_stride(tensor, axis));
      }
      capsules.push_back(std::move(capsule));
    }
    return nb::bytes(words.data(), words.size() * sizeof(uint64_t));
  }

  nb::object find(const nb::tuple& whole_key, nb::handle key, const nb::tuple& inputs) {
    if (PyObject* known = PyDict_GetItemWithError(table_.ptr(), whole_key.ptr())) {
      return nb::borrow(known);
    }
    if (PyErr_Occurred()) throw nb::python_error();
    const nb::object prepared = prepare_(key, inputs);
    if (table_.size() >= kMostCalls) table_.clear();
    table_[whole_key] = prepared;
    return prepared;
  }

  static uintptr_t ask(nb::handle question) {
    return question.is_none() ? 0 : nb::cast<uintptr_t>(question());
  }

  nb::dict table_;
  const nb::callable admit_, expose_, prepare_;
};

}  // namespace

void define_calls(nb::module_& module) {
  nb::class_<Calls>(module, "Calls")
      .def(nb::init<nb::dict, nb::callable, nb::callable, nb::callable>())
      .def("run", &Calls::run);
}

}  // namespace diffqr
