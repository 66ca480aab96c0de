// Makes a CPU kernel of a struct with Args, scratch(), cost() and run(). Each kernel's file is
// built once for each instruction set, whose INSTRUCTION_SET and LANE_BYTES the build defines.
#pragma once

#include "lanes.h"

namespace {

using diffqr::host::Function;

template <template <typename> class Kernel, typename N>
void entry(const void* arguments, const void*, int threads) {
  using Args = typename Kernel<N>::Args;
  Args args;
  __builtin_memcpy(&args, arguments, sizeof args);
  args.each_result([&](const View& view) {
    const Index reach = (args.batch - 1) * view.batch * N::parts;
    diffqr::host::expect_writes(view.data, reach * sizeof(typename N::Real));
  });
  const auto work = [](const void* shared, Index index, void* scratch) {
    const Args& args = *static_cast<const Args*>(shared);
    Group<N> group(index, args.batch, scratch);
    Kernel<N>::run(args, group);
  };
  const Index groups = (args.batch + N::lanes - 1) / N::lanes;
  diffqr::host::for_each_group(work, &args, groups, Kernel<N>::cost(args) * groups,
                               Kernel<N>::scratch(args) * sizeof(N), threads);
}

// Tiny real matrices take two registers at a time, which halves the cost of the loops and gives
// each long operation another to overlap with.
constexpr Index kTiny = 128;  // entries; with more, the wider scratch outgrows the L1
template <template <typename> class Kernel, typename R>
void real_entry(const void* arguments, const void* grid, int threads) {
  if constexpr (LANE_BYTES > 0) {
    using Twice = Number<R, false, 2>;
    typename Kernel<Twice>::Args args;
    __builtin_memcpy(&args, arguments, sizeof args);
    if (args.m * args.n <= kTiny) return entry<Kernel, Twice>(arguments, grid, threads);
  }
  entry<Kernel, Number<R, false>>(arguments, grid, threads);
}

}  // namespace

// Exports the functions for float32, float64, complex64 and complex128, under a name by which the
// planner finds them. The table is constant, so loading it runs no instruction of the set.
#define DIFFQR_HOST_FUNCTIONS(name, ...) DIFFQR_HOST_TABLE(name, INSTRUCTION_SET, __VA_ARGS__)
#define DIFFQR_HOST_TABLE(name, set, ...) DIFFQR_HOST_SYMBOL(name, set) = {__VA_ARGS__};
#define DIFFQR_HOST_SYMBOL(name, set) \
  extern "C" __attribute__((visibility("default"))) const Function diffqr_##name##_##set[4]

#define DIFFQR_HOST_KERNEL(name, Kernel)                                             \
  DIFFQR_HOST_FUNCTIONS(name, real_entry<Kernel, float>, real_entry<Kernel, double>, \
                        entry<Kernel, Number<float, true>>, entry<Kernel, Number<double, true>>)
