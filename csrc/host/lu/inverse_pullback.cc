// The pullback of the inverse, with one matrix in each lane.
//
// In    x, x_bar  (n, n)
// Out   a_bar     (n, n), which is -X^H Xbar X^H
#include "../blas/products.h"
#include "../common/entry.h"

namespace {

template <typename N>
struct InversePullback {
  struct Args {
    View x, x_bar, a_bar;
    Index batch, m, n;  // m = n
    template <typename F>
    void each_result(F f) const {
      f(a_bar);
    }
  };
  static Index scratch(const Args& x) { return 3 * Group<N>::size(x.n, x.n); }
  static double cost(const Args& x) { return double(x.n) * x.n * (2 * x.n + 3 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index n = args.n;
    group.will_store(args.a_bar, n, n);
    const Matrix<N> t = group.load(args.x, n, n).transposed(), bar = group.load(args.x_bar, n, n);
    const Matrix<N> half = group.take(n, n);
    multiply<true, false>(t, bar, false, group.prefetch,
                          [&](Index i, Index j, N z) { half(i, j) = -z; });
    multiply<false, true>(half, t, false, group.prefetch,
                          [&](Index i, Index j, N z) { bar(i, j) = z; });
    group.store(args.a_bar, bar);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(inverse_pullback, InversePullback)
