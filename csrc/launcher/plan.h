// A plan: the steps that solve one problem, and the tensors that they expect.
#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "cuda.h"

namespace diffqr {

// Arguments are eight-byte words. A pointer's word holds an offset in bytes, to which the address
// of its operand is added at each run.
struct Step {
  enum class Kind { kKernel, kHost, kGemm };
  // A run of urgent steps may overlap the run of background steps that follows it.
  enum class Lane { kAlone, kUrgent, kBackground };

  Kind kind;
  Lane lane;
  void* function;
  Grid grid;
  std::vector<uint64_t> words;
  std::vector<std::pair<size_t, size_t>> pointers;  // (word, operand)
};

// An element's type, as DLPack gives it.
struct Element {
  enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kComplex = 5 };
  uint8_t code, bits;
};

struct Operand {
  Element element;
  std::vector<int64_t> shape, strides;
};

// Plans hold no Python object, so any thread may run or drop one.
struct Plan {
  std::shared_ptr<Gpu> gpu;  // null on the host
  std::shared_ptr<Blas> blas;
  Dtype dtype;                    // the working one
  std::vector<Operand> operands;  // the workspace is one more, after these
  size_t workspace;
  std::vector<Step> steps;

  // Throws unless every step can run.
  void validate() const;
  // Enqueues the steps, given one address for each operand and then the workspace's.
  // `threads` bounds those of a host step.
  void run(const std::vector<void*>& addresses, void* stream, int threads = 0) const;
};

constexpr size_t kMostWords = 128;
constexpr size_t kWorkspaceAlignment = 256;  // cuBLAS's need; plans reserve the slack for it

extern std::atomic<uint64_t> run_count;

}  // namespace diffqr
