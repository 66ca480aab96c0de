// Threads last for one call. With no pool, there is nothing for a fork to leave broken.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#endif

#include "host.h"

namespace diffqr::host {
namespace {

// Work enough to outweigh a thread's start several times.
constexpr double kCostOfThread = 3e5;
constexpr size_t kStackLines = 128;

int default_threads() {
  const char* chosen = std::getenv("OMP_NUM_THREADS");
  if (chosen && std::atoi(chosen) > 0) return std::atoi(chosen);
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// Linux may queue a new thread behind its creator, and leave it there for milliseconds while other
// cores idle. Barring the creator's core for a moment moves it, and binds it to nothing.
void move_off_this_core([[maybe_unused]] std::thread& thread) {
#ifdef __linux__
  cpu_set_t allowed;
  const int here = sched_getcpu();
  if (here < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t elsewhere = allowed;
  CPU_CLR(here, &elsewhere);
  if (pthread_setaffinity_np(thread.native_handle(), sizeof elsewhere, &elsewhere) == 0) {
    pthread_setaffinity_np(thread.native_handle(), sizeof allowed, &allowed);
  }
#endif
}

// XLA's threads flush subnormals, and so would lose the reciprocal of a huge pivot. Threads that
// start meanwhile inherit the default too.
struct DefaultArithmetic {
  DefaultArithmetic() {
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&callers); }
  std::fenv_t callers;
};

struct alignas(64) Line {
  char bytes[64];
};

struct alignas(Line) Counter {
  std::atomic<int64_t> value{0};
};

}  // namespace

void expect_writes([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kPage - 1) / kPage * kPage;
  const uintptr_t last = (address + bytes) / kPage * kPage;
  // Advice that is refused costs time only.
  if (data && first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void for_each_group(void (*work)(const void*, int64_t, void*), const void* arguments, int64_t count,
                    double cost, size_t scratch_bytes, int threads) {
  const DefaultArithmetic arithmetic;
  const double useful = std::min<double>(count, cost / kCostOfThread);
  threads = useful < 2 ? 1 : std::min<double>(useful, threads > 0 ? threads : default_threads());
  const size_t lines = scratch_bytes / sizeof(Line) + 1;
  if (threads == 1 && lines <= kStackLines) {  // a tiny call, of which the heap would be a part
    Line scratch[kStackLines];
    for (int64_t i = 0; i < count; ++i) work(arguments, i, scratch);
    return;
  }
  const std::unique_ptr<Line[]> scratch(new Line[lines * threads]);

  // Each thread starts on a share of its own, so that two seldom fault on the same huge page, which
  // both would clear. It then helps the others, so one that starts late holds nothing up.
  const int64_t portion = std::max<int64_t>(1, count / (64 * threads));
  const auto start = [&](int share) { return count * share / threads; };
  std::vector<Counter> taken(threads);
  const auto run = [&](int thread) {
    for (int turn = 0; turn < threads; ++turn) {
      const int share = (thread + turn) % threads;
      const int64_t end = start(share + 1);
      for (int64_t first; (first = start(share) + taken[share].value.fetch_add(portion)) < end;) {
        for (int64_t i = first; i < std::min(first + portion, end); ++i) {
          work(arguments, i, &scratch[lines * thread]);
        }
      }
    }
  };
  std::vector<std::thread> others;
  others.reserve(threads - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      move_off_this_core(others.emplace_back(run, thread));
    }
  } catch (const std::system_error&) {
    // The threads that did start, and this one, take the rest.
  }
  run(0);
  for (std::thread& other : others) other.join();
}

}  // namespace diffqr::host
