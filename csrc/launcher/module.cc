// The Python face of the launcher. Only diffqr.core imports it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "calls.h"
#include "ffi.h"
#include "gil.h"
#include "plan.h"
#include "tensors.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace diffqr;

namespace {

using Numbers = std::vector<int64_t>;
using OperandFields = std::tuple<std::pair<uint8_t, uint8_t>, Numbers, Numbers>;
using StepFields = std::tuple<Step::Kind, Step::Lane, uintptr_t, std::array<unsigned, 4>, nb::bytes,
                              std::vector<std::pair<size_t, size_t>>>;

// Targets last as long as the process, so a plan's copies need not keep their Python objects alive.
struct GpuHandle {
  std::shared_ptr<Gpu> gpu;
};
struct BlasHandle {
  std::shared_ptr<Blas> blas;
};

Plan make_plan(const GpuHandle* gpu, const BlasHandle* blas, Dtype dtype,
               const std::vector<OperandFields>& operands, size_t workspace,
               const std::vector<StepFields>& steps) {
  Plan plan{gpu ? gpu->gpu : nullptr, blas ? blas->blas : nullptr, dtype, {}, workspace, {}};
  for (const auto& [element, shape, strides] : operands) {
    if (shape.size() != strides.size()) throw nb::value_error("an axis has no stride");
    plan.operands.push_back({{element.first, element.second}, shape, strides});
  }
  for (const auto& [kind, lane, function, grid, bytes, pointers] : steps) {
    std::vector<uint64_t> words(bytes.size() / sizeof(uint64_t));
    std::memcpy(words.data(), bytes.data(), words.size() * sizeof(uint64_t));
    plan.steps.push_back({kind, lane, reinterpret_cast<void*>(function),
                          Grid{grid[0], grid[1], grid[2], grid[3]}, std::move(words), pointers});
  }
  plan.validate();
  return plan;
}

// The names and vector bytes of those that this processor runs, the widest first.
std::vector<std::pair<std::string, int>> instruction_sets() {
  std::vector<std::pair<std::string, int>> sets;
#ifdef DIFFQR_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    sets.emplace_back("AVX-512", 64);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.emplace_back("AVX2", 32);
#endif
  sets.emplace_back("baseline", 16);
  sets.emplace_back("scalar", 0);
  return sets;
}

}  // namespace

NB_MODULE(_launcher, module) {
  nb::set_leak_warnings(false);  // cached plans and targets live until exit

  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float64", Dtype::kFloat64)
      .value("complex64", Dtype::kComplex64)
      .value("complex128", Dtype::kComplex128);
  nb::enum_<Step::Kind>(module, "Kind")
      .value("kernel", Step::Kind::kKernel)
      .value("host", Step::Kind::kHost)
      .value("gemm", Step::Kind::kGemm);
  nb::enum_<Step::Lane>(module, "Lane")
      .value("alone", Step::Lane::kAlone)
      .value("urgent", Step::Lane::kUrgent)
      .value("background", Step::Lane::kBackground);

  nb::class_<GpuHandle>(module, "Gpu")
      .def(nb::new_([](int index) { return GpuHandle{std::make_shared<Gpu>(index)}; }))
      .def("attribute", [](const GpuHandle& self, int id) { return self.gpu->attribute(id); })
      .def_static("driver_version", &Gpu::driver_version)
      .def("largest_cluster",
           [](const GpuHandle& self, uintptr_t kernel, unsigned blocks, unsigned threads,
              unsigned shared_bytes) {
             return self.gpu->largest_cluster(reinterpret_cast<void*>(kernel),
                                              {blocks, threads, shared_bytes});
           })
      .def("load",
           [](const GpuHandle& self, const nb::bytes& bytes, const char* name, int shared_bytes) {
             const std::string image(bytes.c_str(), bytes.size());
             const WithoutGil released;
             return reinterpret_cast<uintptr_t>(self.gpu->load(image, name, shared_bytes));
           });
  nb::class_<BlasHandle>(module, "Blas")
      .def(nb::new_([](const std::string& path, const GpuHandle* gpu) {
             const WithoutGil released;
             return BlasHandle{std::make_shared<Blas>(path, gpu ? gpu->gpu.get() : nullptr)};
           }),
           "path"_a, "gpu"_a.none());

  nb::class_<Plan>(module, "Plan")
      .def(nb::new_(&make_plan), "gpu"_a.none(), "blas"_a.none(), "dtype"_a, "operands"_a,
           "workspace"_a, "steps"_a)
      .def_ro("workspace", &Plan::workspace)
      .def("run", &run_checked, "capsules"_a, "stream"_a, "threads"_a = 0);

  module.def("instruction_sets", &instruction_sets);
  module.attr("workspace_alignment") = kWorkspaceAlignment;
  module.def("run_count", [] { return run_count.load(); });
  define_calls(module);
  define_ffi(module);
}
