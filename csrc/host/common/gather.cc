// Copies operands whose batch axes do not merge into one.
#include "entry.h"

namespace {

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

}  // namespace

DIFFQR_HOST_FUNCTIONS(gather, gather<float, false>, gather<double, false>, gather<float, true>,
                      gather<double, true>)
