// C C^H X = B and its pullback, with one matrix in each lane.
#include "../blas/solve.h"

#include "../common/entry.h"

namespace {

// The operands are those of cholesky/solve.cuh, with any number l of columns.
template <typename N>
struct CholeskySolve {
  struct Args {
    View c, b, x_bar, x, c_bar;
    Index batch, m, n, l;
    template <typename F>
    void each_result(F f) const {
      f(x);
      if (c_bar.data) f(c_bar);
    }
  };
  static Index scratch(const Args& x) {
    return Group<N>::size(x.n, x.n) + (x.c_bar.data ? 4 : 1) * Group<N>::size(x.n, x.l) + x.n;
  }
  static double cost(const Args& x) {
    return double(x.n) * (x.n * x.l * (x.c_bar.data ? 3 : 1) + 2 * N::lanes * (x.n + x.l));
  }

  static Matrix<N> backwards(const Matrix<N>& a) {
    return {&a(0, a.columns - 1), a.rows, a.columns, a.down, -a.across};
  }
  static void conjugate(const Matrix<N>& a) {
    if (N::parts > 1) a.each([](Index, Index, N& x) { x = x.conj(); });
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index n = args.n, l = args.l;
    group.will_store(args.x, n, l);
    const Matrix<N> c = group.load(args.c, n, n), inverse = group.take(1, n);
    inverse.each([&](Index, Index j, N& x) {
      group.prefetch.advance();
      x = c(j, j).conj().reciprocal();
    });
    // C Y = B is Y^H C^H = B^H, and reversing both axes makes C upper triangular.
    const auto forward = [&](const Matrix<N>& y) {
      const Matrix<N> reversed{&c(n - 1, n - 1), n, n, -c.down, -c.across};
      conjugate(y);
      substitute(backwards(y.transposed()), reversed, backwards(inverse), false, group.prefetch);
      conjugate(y);
    };
    // C^H X = Y is X^T conj(C) = Y^T.
    const auto back = [&](const Matrix<N>& x) {
      substitute(x.transposed(), c.transposed(), inverse, false, group.prefetch);
    };
    const Matrix<N> x = group.load(args.b, n, l);
    forward(x);
    if (!args.c_bar.data) return back(x), group.store(args.x, x);

    const Matrix<N> b_bar = group.load(args.x_bar, n, l);
    const Matrix<N> y = group.take(n, l), y_bar = group.take(n, l);
    forward(b_bar);
    x.each([&](Index i, Index j, N& entry) { y(i, j) = entry, y_bar(i, j) = b_bar(i, j); });
    back(x), back(b_bar);
    c.each([&](Index i, Index j, N& entry) {
      if (j > i) return void(entry = N{});
      entry = -(dot<true>(&y(j, 0), y.across, &b_bar(i, 0), y.across, l) +
                dot<true>(&y_bar(j, 0), y.across, &x(i, 0), y.across, l));
    });
    if (args.c_bar.conjugated) conjugate(c);
    group.store(args.x, b_bar), group.store(args.c_bar, c);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(cholesky_solve, CholeskySolve)
