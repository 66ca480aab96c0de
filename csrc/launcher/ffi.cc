#include "ffi.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <new>
#include <shared_mutex>
#include <stdexcept>
#include <tuple>

#include "plan.h"
#include "xla/ffi/api/ffi.h"

namespace nb = nanobind;
namespace ffi = xla::ffi;

namespace diffqr {
namespace {

// The dtype's name and the shape of each input and output.
using Buffers = std::vector<std::pair<std::string, std::vector<int64_t>>>;
// The call's description, its device (-1 for the host), and its buffers.
using Problem = std::tuple<std::string, int, Buffers>;

constexpr size_t kMostPlans = 1024;

// Never released: XLA's threads may outlive the interpreter.
PyObject* planner = nullptr;

// An exiting interpreter kills any other thread that is in it, and with one of XLA's the process
// aborts. So the exit waits for the plans that are being made, and later ones are refused.
class PythonGate {
 public:
  // atexit drops its arguments after the last handler, which may still call diffqr.
  PythonGate() {
    const nb::capsule closer(this,
                             [](void* gate) noexcept { static_cast<PythonGate*>(gate)->close(); });
    nb::module_::import_("atexit").attr("register")(nb::cpp_function([](nb::handle) {}), closer);
  }

  std::shared_lock<std::shared_mutex> enter() {
    std::shared_lock<std::shared_mutex> lock(mutex_);
    if (closed_) throw std::runtime_error("Python has shut down");
    return lock;
  }

 private:
  void close() {
    if (getpid() != process_) return;  // a forked child lacks the threads that it would wait for
    const nb::gil_scoped_release released;
    const std::lock_guard<std::shared_mutex> lock(mutex_);
    closed_ = true;
  }

  const pid_t process_ = getpid();
  std::shared_mutex mutex_;
  bool closed_ = false;
};
PythonGate* gate = nullptr;

const char* dtype_name(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return "float32";
    case ffi::F64:
      return "float64";
    case ffi::C64:
      return "complex64";
    case ffi::C128:
      return "complex128";
    case ffi::S32:
      return "int32";
    case ffi::S64:
      return "int64";
    default:
      throw std::invalid_argument("a buffer has a dtype that the core does not take");
  }
}

std::shared_ptr<const Plan> make_plan(const Problem& problem) {
  const auto pass = gate->enter();
  const nb::gil_scoped_acquire gil;
  try {
    const auto& [description, device, buffers] = problem;
    const nb::object plan = nb::handle(planner)(description, device, buffers);
    return std::make_shared<Plan>(nb::cast<const Plan&>(plan));
  } catch (const nb::python_error& error) {
    throw std::runtime_error(error.what());
  }
}

// XLA may split the batch after lowering, so shapes come from the buffers. The lock is not held
// while planning, which needs the GIL.
std::shared_ptr<const Plan> find_plan(const Problem& problem) {
  static std::mutex& mutex = *new std::mutex;
  static auto& plans = *new std::map<Problem, std::shared_ptr<const Plan>>;
  {
    const std::lock_guard<std::mutex> lock(mutex);
    if (const auto found = plans.find(problem); found != plans.end()) return found->second;
  }
  const auto plan = make_plan(problem);
  const std::lock_guard<std::mutex> lock(mutex);
  if (plans.size() >= kMostPlans) plans.clear();
  return plans[problem] = plan;
}

// Gives `use` the call's plan and the addresses of its buffers.
template <typename Use>
ffi::Error with_plan(std::string_view description, int device, ffi::RemainingArgs inputs,
                     ffi::RemainingRets outputs, Use use) {
  try {
    std::vector<ffi::AnyBuffer> buffers;
    for (size_t i = 0; i < inputs.size(); ++i) buffers.push_back(*inputs.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < outputs.size(); ++i) buffers.push_back(**outputs.get<ffi::AnyBuffer>(i));
    Buffers described;
    std::vector<void*> addresses;
    for (const ffi::AnyBuffer& buffer : buffers) {
      const auto shape = buffer.dimensions();
      described.emplace_back(dtype_name(buffer), std::vector<int64_t>(shape.begin(), shape.end()));
      addresses.push_back(buffer.untyped_data());
    }
    return use(*find_plan({std::string(description), device, std::move(described)}), addresses);
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("diffqr: ") + error.what());
  }
}

template <typename Allocate>
ffi::Error execute(std::string_view problem, int device, void* stream, ffi::RemainingArgs inputs,
                   ffi::RemainingRets outputs, Allocate allocate) {
  const auto run = [&](const Plan& plan, std::vector<void*>& addresses) {
    if (plan.workspace > 0) {
      addresses.push_back(allocate(plan.workspace));
      if (!addresses.back()) {
        return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                          "diffqr: out of memory for a workspace of " +
                              std::to_string(plan.workspace) + " bytes");
      }
    }
    plan.run(addresses, stream);
    return ffi::Error::Success();
  };
  return with_plan(problem, device, inputs, outputs, run);
}

// Planning loads modules and cuBLAS, which can wait for a kernel of NCCL that is itself waiting for
// this device. XLA runs this stage for every call of a program before it starts any of them.
ffi::Error initialize_gpu(int32_t device, std::string_view problem, ffi::RemainingArgs inputs,
                          ffi::RemainingRets outputs) {
  return with_plan(problem, device, inputs, outputs,
                   [](auto&&...) { return ffi::Error::Success(); });
}

// XLA's allocator is ordered with the compute stream, so scratch memory may go back at once.
ffi::Error on_gpu(void* stream, int32_t device, ffi::ScratchAllocator scratch,
                  std::string_view problem, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  return execute(problem, device, stream, inputs, outputs,
                 [&](size_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); });
}

ffi::Error on_host(std::string_view problem, ffi::RemainingArgs inputs,
                   ffi::RemainingRets outputs) {
  std::unique_ptr<char[]> workspace;
  return execute(problem, -1, nullptr, inputs, outputs, [&](size_t bytes) {
    workspace.reset(new (std::nothrow) char[bytes]);
    return workspace.get();
  });
}

XLA_FFI_DEFINE_HANDLER(gpu_initializer, initialize_gpu,
                       ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Attr<std::string_view>("problem")
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(gpu_handler, on_gpu,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<void*>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::ScratchAllocator>()
                           .Attr<std::string_view>("problem")
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(
    host_handler, on_host,
    ffi::Ffi::Bind().Attr<std::string_view>("problem").RemainingArgs().RemainingRets());

}  // namespace

void define_ffi(nb::module_& module) {
  module.def("ffi_handler", [](bool gpu, nb::callable plan) {
    if (!gate) gate = new PythonGate;
    planner = plan.release().ptr();
    nb::dict stages;
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(gpu ? gpu_handler : host_handler));
    if (gpu) stages["initialize"] = nb::capsule(reinterpret_cast<void*>(gpu_initializer));
    return stages;
  });
  module.def("ffi_version", [] { return std::pair(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR); });
}

}  // namespace diffqr
