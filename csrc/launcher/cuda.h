// The CUDA driver and cuBLAS, found at run time. The build needs no toolkit, and serves CUDA 12
// and 13 alike: the few declarations here are part of both libraries' stable binary interface.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>

namespace diffqr {

enum class Dtype { kFloat32, kFloat64, kComplex64, kComplex128 };

struct Grid {
  unsigned blocks, threads, shared_bytes;
  unsigned cluster;  // 0 if all blocks must be resident at once
};

// An urgent stream that serves one of the caller's, and an event for each direction between them.
struct Companion {
  void *stream, *forked, *finished;
};

// One GPU, through its primary context, which torch, CuPy and JAX all use.
class Gpu {
 public:
  explicit Gpu(int index);
  int index() const { return index_; }
  int attribute(int id) const;
  static int driver_version();  // 12080 for CUDA 12.8
  // Loads a compiled module for good, and returns its kernel of that name.
  void* load(const std::string& image, const char* name, int shared_bytes) const;
  // The most blocks that a cluster of this kernel can have here. `grid.cluster` is not read.
  int largest_cluster(void* kernel, const Grid& grid) const;
  void launch(void* kernel, const Grid& grid, void* arguments, void* stream) const;
  // Null if `stream` gets none. No two streams share one, since a capture would take it along.
  const Companion* companion(void* stream);

  // Makes the GPU's context current for a scope. A thread may have another one, or none.
  class Current {
   public:
    explicit Current(const Gpu* gpu);
    Current(const Current&) = delete;
    ~Current();

   private:
    bool pushed_ = false;
  };

  // For a scope, lets this thread set things up while some stream is being captured.
  class Setup {
   public:
    explicit Setup(const Gpu* gpu);
    Setup(const Setup&) = delete;
    ~Setup();

   private:
    Current current_;
    bool active_;
    int mode_;
  };

 private:
  int index_, device_ = 0;
  void* context_ = nullptr;
  std::mutex mutex_;
  std::unordered_map<void*, Companion> companions_;  // never destroyed, as a capture may hold one
};

// Lets work run beside the caller's stream, until `join` or the end of the scope.
class Fork {
 public:
  Fork(Gpu* gpu, void* stream) : gpu_(gpu), stream_(stream) {}
  Fork(const Fork&) = delete;
  ~Fork();
  // A stream that follows what the caller's holds so far. It may be the caller's itself.
  void* open();
  void join();

 private:
  Gpu* gpu_;
  void* stream_;
  const Companion* open_ = nullptr;
};

// The arguments of a GEMM step: C = alpha op(A) op(B) + beta C, column-major and strided.
struct GemmArguments {
  int64_t op_a, op_b, m, n, k, batch;
  double alpha, beta;
  struct {
    void* data;
    int64_t leading, stride;
  } a, b, c;
  void* workspace;
  int64_t workspace_bytes;
};

// A cuBLAS handle of our own, so that no framework's math mode reaches it.
class Blas {
 public:
  Blas(const std::string& path, const Gpu* gpu);
  void gemm(Dtype dtype, const GemmArguments& arguments, void* stream);

 private:
  void* handle_ = nullptr;
  void* gemm_[4];
  int (*set_stream_)(void*, void*);
  int (*set_workspace_)(void*, void*, size_t);
  std::mutex mutex_;  // the stream and the workspace are state of the handle
};

}  // namespace diffqr
