// The CPU kernels for one instruction set. The build defines LANE_BYTES, and FIND as the name of
// this copy's function in host.h.
#include "../qr/factor.h"
#include "../qr/pullback.h"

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

// Copies a whole tensor to dense memory. Its (size, stride) pairs follow, outermost first.
struct Gather {
  View to, from;
  Index axes;
};
template <typename N>
void gather_axis(typename N::Real*& to, const typename N::Real* from, const Index* axis, Index axes,
                 bool conjugated) {
  if (axes == 0) {
    for (int p = 0; p < N::parts; ++p) *to++ = p && conjugated ? -from[p] : from[p];
    return;
  }
  for (Index i = 0; i < axis[0]; ++i) {
    gather_axis<N>(to, from + i * axis[1] * N::parts, axis + 2, axes - 1, conjugated);
  }
}
template <typename R, bool Complex>
void gather(const void* arguments, const void*, int) {
  Gather args;
  __builtin_memcpy(&args, arguments, sizeof args);
  R* to = static_cast<R*>(args.to.data);
  const Index* axis = static_cast<const Index*>(arguments) + sizeof args / sizeof(Index);
  gather_axis<Number<R, Complex>>(to, static_cast<const R*>(args.from.data), axis, args.axes,
                                  args.from.conjugated);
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

template <template <typename> class Kernel>
Function with_dtype(int dtype) {
  const Function functions[] = {real_entry<Kernel, float>, real_entry<Kernel, double>,
                                entry<Kernel, Number<float, true>>,
                                entry<Kernel, Number<double, true>>};
  return functions[dtype];
}

}  // namespace

Function diffqr::host::FIND(const char* op, int dtype) {
  if (!__builtin_strcmp(op, "factor")) return with_dtype<Factor>(dtype);
  if (!__builtin_strcmp(op, "pullback")) return with_dtype<Pullback>(dtype);
  if (!__builtin_strcmp(op, "solve")) return with_dtype<Solve>(dtype);
  if (!__builtin_strcmp(op, "product")) return with_dtype<Product>(dtype);
  if (!__builtin_strcmp(op, "sum")) return with_dtype<Sum>(dtype);
  const Function gathers[] = {gather<float, false>, gather<double, false>, gather<float, true>,
                              gather<double, true>};
  return __builtin_strcmp(op, "gather") ? nullptr : gathers[dtype];
}
