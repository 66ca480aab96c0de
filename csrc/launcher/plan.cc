#include "plan.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "../host/host.h"

namespace diffqr {

std::atomic<uint64_t> run_count{0};

void Plan::validate() const {
  for (const Step& step : steps) {
    bool valid = step.words.size() <= kMostWords;
    for (const auto& [word, operand] : step.pointers) {
      valid &= word < step.words.size() && operand < operands.size() + (workspace > 0);
    }
    if (step.kind == Step::Kind::kGemm) {
      valid &= blas && step.words.size() * sizeof(uint64_t) == sizeof(GemmArguments);
    } else {
      valid &= step.function && (step.kind == Step::Kind::kKernel) == bool(gpu);
    }
    if (!valid) throw std::invalid_argument("a step does not fit its plan");
  }
}

void Plan::run(const std::vector<void*>& addresses, void* caller, int threads) const {
  ++run_count;
  if (steps.empty()) return;
  const Gpu::Current current(gpu.get());
  Fork fork(gpu.get(), caller);
  Step::Lane lane = Step::Lane::kAlone;
  void* stream = caller;
  for (const Step& step : steps) {
    if (step.lane != lane) {
      lane = step.lane;
      if (lane == Step::Lane::kAlone) fork.join();
      stream = lane == Step::Lane::kUrgent ? fork.open() : caller;
    }
    uint64_t words[kMostWords];
    std::copy(step.words.begin(), step.words.end(), words);
    for (const auto& [word, operand] : step.pointers) {
      auto base = reinterpret_cast<uintptr_t>(addresses[operand]);
      if (operand == operands.size()) base += -base % kWorkspaceAlignment;
      words[word] += base;
    }
    switch (step.kind) {
      case Step::Kind::kKernel:
        gpu->launch(step.function, step.grid, words, stream);
        break;
      case Step::Kind::kHost:
        reinterpret_cast<host::Function>(step.function)(words, &step.grid, threads);
        break;
      case Step::Kind::kGemm:
        GemmArguments arguments;
        std::memcpy(&arguments, words, sizeof arguments);
        blas->gemm(dtype, arguments, stream);
    }
  }
  fork.join();
}

}  // namespace diffqr
