#include "cuda.h"

#include <dlfcn.h>

#include <stdexcept>
#include <utility>

namespace diffqr {
namespace {

class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }
  template <typename Pointer>
  void bind(Pointer& pointer, const std::string& name) const {
    pointer = reinterpret_cast<Pointer>(dlsym(handle_, name.c_str()));
    if (!pointer) throw std::runtime_error("the library is too old: it has no " + name);
  }

 private:
  void* handle_;
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
constexpr int kCooperative = 2, kClusterDimension = 4, kMaxDynamicSharedBytes = 8,
              kRelaxedCapture = 2;
constexpr unsigned kNonBlockingStream = 1, kUntimedEvent = 2;
constexpr uintptr_t kPerThreadStream = 2;  // one handle for many streams
constexpr size_t kMostCompanions = 256;

struct Driver {
  int (*init)(unsigned);
  int (*get_version)(int*);
  int (*error_string)(int, const char**);
  int (*get_device)(int*, int);
  int (*get_attribute)(int*, int, int);
  int (*retain_context)(void**, int);
  int (*get_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*exchange_capture_mode)(int*);
  int (*load_module)(void**, const void*);
  int (*get_function)(void**, void*, const char*);
  int (*set_attribute)(void*, int, int);
  int (*largest_cluster)(int*, void*, const LaunchConfig*);
  int (*launch)(const LaunchConfig*, void*, void**, void**);
  int (*get_priorities)(int*, int*);
  int (*create_stream)(void**, unsigned, int);
  int (*create_event)(void**, unsigned);
  int (*record_event)(void*, void*);
  int (*wait_event)(void*, void*, unsigned);

  Driver() {
    const Library library("libcuda.so.1");
    library.bind(init, "cuInit");
    library.bind(get_version, "cuDriverGetVersion");
    library.bind(error_string, "cuGetErrorString");
    library.bind(get_device, "cuDeviceGet");
    library.bind(get_attribute, "cuDeviceGetAttribute");
    library.bind(retain_context, "cuDevicePrimaryCtxRetain");
    library.bind(get_context, "cuCtxGetCurrent");
    library.bind(push_context, "cuCtxPushCurrent_v2");
    library.bind(pop_context, "cuCtxPopCurrent_v2");
    library.bind(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
    library.bind(load_module, "cuModuleLoadData");
    library.bind(get_function, "cuModuleGetFunction");
    library.bind(set_attribute, "cuFuncSetAttribute");
    library.bind(largest_cluster, "cuOccupancyMaxPotentialClusterSize");
    library.bind(launch, "cuLaunchKernelEx");
    library.bind(get_priorities, "cuCtxGetStreamPriorityRange");
    library.bind(create_stream, "cuStreamCreateWithPriority");
    library.bind(create_event, "cuEventCreate");
    library.bind(record_event, "cuEventRecord");
    library.bind(wait_event, "cuStreamWaitEvent");
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(int status, const char* action) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().error_string(status, &text);
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           (text ? text : "error " + std::to_string(status)));
}

void check_blas(int status, const char* action) {
  if (status == 0) return;
  throw std::runtime_error(std::string("cuBLAS failed to ") + action + ": status " +
                           std::to_string(status));
}

void order_streams(void* first, void* event, void* second) {
  check(driver().record_event(event, first), "mark a stream");
  check(driver().wait_event(second, event, 0), "order two streams");
}

}  // namespace

Gpu::Gpu(int index) : index_(index) {
  check(driver().init(0), "start");
  check(driver().get_device(&device_, index), "find the device");
  check(driver().retain_context(&context_, device_), "open the device");
}

int Gpu::attribute(int id) const {
  int value = 0;
  check(driver().get_attribute(&value, id, device_), "describe the device");
  return value;
}

int Gpu::driver_version() {
  int version = 0;
  check(driver().get_version(&version), "give its version");
  return version;
}

void* Gpu::load(const std::string& image, const char* name, int shared_bytes) const {
  const Setup setup(this);
  void *module, *kernel;
  check(driver().load_module(&module, image.data()), "load a kernel");
  check(driver().get_function(&kernel, module, name), "find a kernel");
  check(driver().set_attribute(kernel, kMaxDynamicSharedBytes, shared_bytes),
        "reserve shared memory");
  return kernel;
}

int Gpu::largest_cluster(void* kernel, const Grid& grid) const {
  const Setup setup(this);
  const LaunchConfig config{{grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes};
  int size = 0;
  check(driver().largest_cluster(&size, kernel, &config), "size a cluster");
  return size;
}

void Gpu::launch(void* kernel, const Grid& grid, void* arguments, void* stream) const {
  LaunchAttribute together = grid.cluster ? LaunchAttribute{kClusterDimension, {grid.cluster, 1, 1}}
                                          : LaunchAttribute{kCooperative, {1}};
  const LaunchConfig config{{grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream,
                            &together,           grid.cluster != 1};
  check(driver().launch(&config, kernel, &arguments, nullptr), "launch a kernel");
}

const Companion* Gpu::companion(void* stream) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (const auto known = companions_.find(stream); known != companions_.end()) {
    return &known->second;
  }
  if (reinterpret_cast<uintptr_t>(stream) == kPerThreadStream) return nullptr;
  if (companions_.size() >= kMostCompanions) return nullptr;
  const Setup setup(this);
  Companion made;
  int lowest, highest;
  check(driver().get_priorities(&lowest, &highest), "read the priorities of streams");
  check(driver().create_stream(&made.stream, kNonBlockingStream, highest), "create a stream");
  check(driver().create_event(&made.forked, kUntimedEvent), "create an event");
  check(driver().create_event(&made.finished, kUntimedEvent), "create an event");
  return &companions_.emplace(stream, made).first->second;
}

void* Fork::open() {
  join();
  const Companion* companion = gpu_ ? gpu_->companion(stream_) : nullptr;
  if (!companion) return stream_;
  order_streams(stream_, companion->forked, companion->stream);
  open_ = companion;
  return companion->stream;
}

void Fork::join() {
  if (const Companion* companion = std::exchange(open_, nullptr)) {
    order_streams(companion->stream, companion->finished, stream_);
  }
}

Fork::~Fork() {
  try {
    join();
  } catch (const std::runtime_error&) {  // the error that is ending the scope says more
  }
}

Gpu::Current::Current(const Gpu* gpu) {
  if (!gpu) return;
  void* current = nullptr;
  check(driver().get_context(&current), "read the current context");
  if (current == gpu->context_) return;
  check(driver().push_context(gpu->context_), "enter the device's context");
  pushed_ = true;
}

Gpu::Current::~Current() {
  void* popped;
  if (pushed_) driver().pop_context(&popped);
}

Gpu::Setup::Setup(const Gpu* gpu) : current_(gpu), active_(gpu), mode_(kRelaxedCapture) {
  if (active_) check(driver().exchange_capture_mode(&mode_), "relax stream capture");
}

Gpu::Setup::~Setup() {
  if (active_) driver().exchange_capture_mode(&mode_);
}

// The handle is never destroyed: a captured graph may outlive every object that knows of it.
Blas::Blas(const std::string& path, const Gpu* gpu) {
  const Library library(path);
  int (*create)(void**);
  library.bind(create, "cublasCreate_v2");
  library.bind(set_stream_, "cublasSetStream_v2");
  library.bind(set_workspace_, "cublasSetWorkspace_v2");
  for (int i = 0; i < 4; ++i) {
    library.bind(gemm_[i], std::string("cublas") + "SDCZ"[i] + "gemmStridedBatched");
  }
  const Gpu::Setup setup(gpu);
  check_blas(create(&handle_), "start");
}

void Blas::gemm(Dtype dtype, const GemmArguments& g, void* stream) {
  using Function = int (*)(void*, int, int, int, int, int, const void*, const void*, int, long long,
                           const void*, int, long long, const void*, void*, int, long long, int);
  // A complex scalar is a real one followed by zero.
  alignas(16) const float narrow[2][2] = {{float(g.alpha)}, {float(g.beta)}};
  alignas(16) const double wide[2][2] = {{g.alpha}, {g.beta}};
  const bool single = dtype == Dtype::kFloat32 || dtype == Dtype::kComplex64;
  const auto scalar = [&](int i) { return single ? static_cast<const void*>(narrow[i]) : wide[i]; };

  const std::lock_guard<std::mutex> lock(mutex_);
  check_blas(set_stream_(handle_, stream), "take the stream");  // this resets the workspace
  check_blas(set_workspace_(handle_, g.workspace, g.workspace_bytes), "take the workspace");
  check_blas(
      reinterpret_cast<Function>(gemm_[int(dtype)])(
          handle_, g.op_a, g.op_b, g.m, g.n, g.k, scalar(0), g.a.data, g.a.leading, g.a.stride,
          g.b.data, g.b.leading, g.b.stride, scalar(1), g.c.data, g.c.leading, g.c.stride, g.batch),
      "multiply");
}

}  // namespace diffqr
