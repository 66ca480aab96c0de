// A = C C^H, with one matrix in each lane.
#include "../blas/products.h"
#include "../common/entry.h"

namespace {

// Reads A (n, n) on and below its diagonal. C is all NaN unless A is finite and positive definite.
template <typename N>
struct Cholesky {
  using R = typename N::Real;
  using Reals = typename N::Reals;
  struct Args {
    View a, c;
    Index batch, m, n;
    template <typename F>
    void each_result(F f) const {
      f(c);
    }
  };
  static Index scratch(const Args& x) { return Group<N>::size(x.n, x.n) + 2 * x.n; }
  static double cost(const Args& x) { return double(x.n) * x.n * (x.n / 6 + 2 * N::lanes); }

  // Replaces a pivot by its root, and returns the reciprocal. Both are NaN if the pivot fails.
  static Reals take_root(N& pivot) {
    const Reals x = pivot.re(), failed = R(__builtin_nan(""));
    const Reals root = square_root(select(Reals(0) < x, select(x < Reals(8), x, failed), failed));
    pivot = N::make(root);
    return 1 / root;
  }

  // Two columns at a time, which first take the terms of all earlier ones.
  static void factor(const Matrix<N> a, Prefetch<N>& prefetch) {
    static_assert(Tile<N>::columns == 2, "a step finishes the two columns of a tile");
    const Index n = a.rows;
    for (Index j = 0; j < n; j += 2) {
      const bool pair = j + 1 < n;
      for (Index i = j; j > 0 && i < n; i += Tile<N>::rows) {
        prefetch.advance();
        const Tile<N> sum = tile<false, true>(a, a.transposed(), i, j, 0, j);
        sum.each([&](int r, int c) {
          if (i + r < n && (c == 0 || pair)) a(i + r, j + c) = a(i + r, j + c) - sum.at[r][c];
        });
      }
      const Reals first = take_root(a(j, j));
      if (!pair) break;
      const N link = a(j + 1, j) = a(j + 1, j) * first;
      a(j + 1, j + 1) = N::make(a(j + 1, j + 1).re() - link.squared());
      const Reals second = take_root(a(j + 1, j + 1));
      prefetch.advance();
      for (Index i = j + 2; i < n; ++i) {
        const N x = a(i, j) = a(i, j) * first;
        a(i, j + 1) = (a(i, j + 1) - x * link.conj()) * second;
      }
    }
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index n = args.n;
    group.will_store(args.c, n, n);
    const Matrix<N> a = group.load(args.a, n, n), down = group.take(1, n), up = group.take(1, n);
    // Powers of two bring the diagonal near 1.
    for (Index i = 0; i < n; ++i) {
      const auto exponent = N::scaling_exponent(a(i, i).re(), 0) >> 1;
      const Reals scale = N::power_of_two(exponent);
      down(0, i) = N::make(scale), up(0, i) = N::make(N::power_of_two(-exponent));
      group.prefetch.advance();
      for (Index j = 0; j <= i; ++j) a(i, j) = a(i, j) * scale * down(0, j).re();
    }
    factor(a, group.prefetch);
    // A failure reaches the last pivot.
    const Reals last = a(n - 1, n - 1).re(), zero = last - last;
    for (Index i = 0; i < n; ++i) {
      const Reals scale = up(0, i).re() + zero;
      for (Index j = 0; j <= i; ++j) a(i, j) = a(i, j) * scale;
      for (Index j = i + 1; j < n; ++j) a(i, j) = N::make(zero, zero);
    }
    group.store(args.c, a);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(cholesky, Cholesky)
