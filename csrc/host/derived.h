// Triangular solves, products and the pullback of QR, with one matrix in each lane.
#pragma once

#include "products.h"

namespace {

// Solves X U^H = S in place. It reads U above the diagonal only; `inverse` stands for the
// reciprocals of U^H's diagonal. With `lower`, S and so X are lower triangular.
template <typename N>
DIFFQR_ROUTINE void substitute(const Matrix<N> s, const Matrix<N> u, const Matrix<N> inverse,
                               bool lower, Prefetch<N>& prefetch) {
  static_assert(Tile<N>::columns == 2, "a step solves for the two columns of a tile");
  const Matrix<N> u_t = u.leading(s.columns, s.columns).transposed();
  for (Index j = (s.columns + 1) / 2 * 2 - 2; j >= 0; j -= 2) {
    const bool pair = j + 1 < s.columns;
    for (Index i = lower ? j : 0; i < s.rows; i += Tile<N>::rows) {
      const Index last = lower && i + Tile<N>::rows < s.columns ? i + Tile<N>::rows : s.columns;
      prefetch.advance();
      const Tile<N> known = tile<false, true>(s, u_t, i, j, j + 2, last);
#pragma GCC unroll 4
      for (int r = 0; r < Tile<N>::rows; ++r) {
        if (i + r == s.rows) break;
        N sum = known.at[r][0];
        if (pair) {
          const N x = (s(i + r, j + 1) - known.at[r][1]) * inverse(0, j + 1);
          s(i + r, j + 1) = x, sum = sum + x * u(j, j + 1).conj();
        }
        s(i + r, j) = (s(i + r, j) - sum) * inverse(0, j);
      }
    }
  }
}

// X U^H = S, for U (n, n) upper triangular and S (m, n).
template <typename N>
struct Solve {
  struct Args {
    View u, s, x;
    Index batch, m, n, unit_diagonal;
    template <typename F>
    void each_result(F f) const {
      f(x);
    }
  };
  static Index scratch(const Args& x) {
    return Group<N>::size(x.n, x.n) + Group<N>::size(x.m, x.n) + x.n;
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (x.n / 2 + 2 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    group.will_store(args.x, args.m, args.n);
    const Matrix<N> u = group.load(args.u, args.n, args.n), s = group.load(args.s, args.m, args.n);
    const Matrix<N> inverse = group.take(1, args.n);
    inverse.each([&](Index, Index j, N& x) {
      group.prefetch.advance();  // one row of S has too few tiles to fetch all of U
      x = args.unit_diagonal ? N::make(1) : u(j, j).conj().reciprocal();
    });
    substitute(s, u, inverse, false, group.prefetch);
    group.store(args.x, s);
  }
};

// C = A B, for A (m, k) and B (k, n).
template <typename N>
struct Product {
  struct Args {
    View a, b, c;
    Index batch, m, k, n;
    template <typename F>
    void each_result(F f) const {
      f(c);
    }
  };
  static Index scratch(const Args& x) {
    return Group<N>::size(x.m, x.k) + Group<N>::size(x.k, x.n) + Group<N>::size(x.m, x.n);
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (x.k + 2 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    group.will_store(args.c, args.m, args.n);
    const Matrix<N> a = group.load(args.a, args.m, args.k), b = group.load(args.b, args.k, args.n);
    const Matrix<N> c = group.take(args.m, args.n);
    multiply<false, false>(a, b, false, group.prefetch,
                           [&](Index i, Index j, N x) { c(i, j) = x; });
    group.store(args.c, c);
  }
};

// The sum of the n entries of a row.
template <typename N>
struct Sum {
  struct Args {
    View terms, sum;
    Index batch, m, n;
    template <typename F>
    void each_result(F) const {}
  };
  static Index scratch(const Args& x) { return x.n + 1; }
  static double cost(const Args& x) { return double(x.n) * 2 * N::lanes; }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Matrix<N> terms = group.load(args.terms, 1, args.n), sum = group.take(1, 1);
    const N one = N::make(1);
    sum(0, 0) = dot<false>(&one, 0, terms.data, terms.across, args.n);
    group.store(args.sum, sum);
  }
};

// The pullback, in the form of pullback.cuh: q, q_bar (m, p); r, r_bar (p, n); x_bar (m, n).
// If q and q_bar are some rows of taller matrices, `gram` (p, p) is Q^H Qbar over all the rows.
template <typename N>
struct Pullback {
  using Reals = typename N::Reals;
  struct Args {
    View q, r, q_bar, r_bar, x_bar, gram;
    Index batch, m, p, n;
    double rtol;
    template <typename F>
    void each_result(F f) const {
      f(x_bar);
    }
  };
  static Index scratch(const Args& x) {
    const auto size = Group<N>::size;
    return 2 * size(x.m, x.p) + 3 * size(x.p, x.n) + size(x.p, x.p) + size(x.m, x.n) + x.p;
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (3 * x.p + 4 * N::lanes); }

  // 1 / conj(R_jj), or zero for a dead pivot.
  static void invert_pivots(const Matrix<N>& r, const Matrix<N>& inverse, double rtol) {
    Reals trailing{};
    for (Index j = inverse.columns - 1; j >= 0; --j) {
      Reals column{};
      for (Index c = j; c < r.columns; ++c) trailing = larger(trailing, r(j, c).magnitude());
      for (Index i = 0; i <= j; ++i) column = larger(column, r(i, j).magnitude());
      const Reals limit = Reals(rtol) * smaller(column, trailing);
      inverse(0, j) = r(j, j).conj().reciprocal().zero_where(r(j, j).magnitude() <= limit);
    }
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index m = args.m, p = args.p, n = args.n, k = p < n ? p : n;
    const bool has_q_bar = args.q_bar.data, has_r_bar = args.r_bar.data;
    const bool tall = has_q_bar && (m > p || args.gram.data);
    group.will_store(args.x_bar, m, n);
    const Matrix<N> q = group.load(args.q, m, p), r = group.load(args.r, p, n);
    const Matrix<N> q_bar = has_q_bar ? group.load(args.q_bar, m, p) : q;
    const Matrix<N> r_bar = has_r_bar ? group.load(args.r_bar, p, n) : r;
    // Results take the place of what they are made from, which keeps more in the cache.
    const Matrix<N> big_m = group.take(p, p), inverse = group.take(1, k);
    const Matrix<N> s = args.gram.data ? group.load(args.gram, p, p) : group.take(p, n);
    const Matrix<N> gram = tall ? s : big_m;
    const Matrix<N> x_bar = has_q_bar && n <= p ? q_bar.leading(m, n) : group.take(m, n);
    invert_pivots(r, inverse, args.rtol);
    if (!args.gram.data) {
      multiply<true, false>(q.leading(has_q_bar ? m : 0, p).transposed(), q_bar, false,
                            group.prefetch, [&](Index i, Index j, N x) { gram(i, j) = x; });
    }
    multiply<false, true>(r_bar.leading(p, has_r_bar ? n : 0), r.transposed(), true, group.prefetch,
                          [&](Index i, Index j, N x) { big_m(i, j) = x - gram(i, j); });
    s.each([&](Index i, Index j, N& x) {
      const N low = i < j ? N{} : (big_m(j, i).conj() - big_m(i, j)) * Reals(i == j ? 0.5 : 1);
      x = tall ? low - x : low;
    });
    substitute(s.leading(p, k), r, inverse, !tall, group.prefetch);
    if (tall) substitute(q_bar, r, inverse, false, group.prefetch);
    if (has_r_bar) s.each([&](Index i, Index j, N& x) { x = x + r_bar(i, j); });
    multiply<false, false>(q, s, false, group.prefetch, [&](Index i, Index j, N x) {
      x_bar(i, j) = tall ? x + x_bar(i, j) : x;
    });
    group.store(args.x_bar, x_bar);
  }
};

}  // namespace
