// The pullback of A = C C^H, with one matrix in each lane.
#include "../common/entry.h"

namespace {

// The Hermitian G (n, n) with tril(G C) = tril(Cbar) / 2. Column j of that equation gives column j
// of G from the later ones.
template <typename N>
struct CholeskyPullback {
  using Reals = typename N::Reals;
  struct Args {
    View c, c_bar, g;
    Index batch, m, n;
    template <typename F>
    void each_result(F f) const {
      f(g);
    }
  };
  static Index scratch(const Args& x) { return 2 * Group<N>::size(x.n, x.n); }
  static double cost(const Args& x) { return double(x.n) * x.n * (x.n / 2 + 3 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index n = args.n;
    group.will_store(args.g, n, n);
    const Matrix<N> c = group.load(args.c, n, n), g = group.load(args.c_bar, n, n);
    for (Index j = n - 1; j >= 0; --j) {
      const Reals inverse = 1 / c(j, j).re();
      // A row of G is the conjugate of its column, whose entries are adjacent.
      const auto entry = [&](Index i) {
        const N sum = dot<true>(&g(j, i) + 1, 1, &c(j, j) + 1, 1, n - 1 - j);
        return (g(i, j) * Reals(0.5) - sum) * inverse;
      };
      for (Index i = j + 1; i < n; ++i) {
        if (i % 2) group.prefetch.advance();
        g(i, j) = entry(i), g(j, i) = g(i, j).conj();
      }
      g(j, j) = N::make(entry(j).re());
    }
    group.store(args.g, g);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(cholesky_pullback, CholeskyPullback)
