// Householder QR with one matrix in each lane.
//
// In    a    (m, n)
// Out   q    (m, p), r  (p, n), h  (m, n) as LAPACK's geqrf, tau  (1, k); each optional
// Columns are scaled as in the CUDA kernel (householder.cuh), so nothing branches on a value.
#pragma once

#include "lanes.h"

namespace {

template <typename N>
struct Factor {
  using Reals = typename N::Reals;
  using Bits = typename N::Bits;
  static constexpr int bias = Format<typename N::Real>::bias;

  struct Args {
    View a, q, r, h, tau;
    Index batch, m, n, p, positive;
  };
  static Index scratch(const Args& x) {
    return Group<N>::size(x.m, x.n) + 3 * x.n + (x.q.data ? Group<N>::size(x.m, x.p) : 0);
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (x.p + 2 * N::lanes); }

  // Applies I - tau v v^H, with v = (1, a[j + 1:, j]), to rows j and on of c's columns from
  // `first`.
  static void reflect(const Matrix<N>& a, Index j, N tau, const Matrix<N>& c, Index first) {
    const N* v = &a(j, j);
    const Index length = a.rows - j;
    for (Index column = first; column < c.columns; ++column) {
      N* y = &c(j, column);
      const N weight = tau * (y[0] + dot<true>(v + 1, 1, y + 1, 1, length - 1));
      y[0] = y[0] - weight;
      for (Index i = 1; i < length; ++i) y[i] = y[i] - v[i] * weight;
    }
  }

  // Turns column j into its reflector and R's diagonal entry, and returns tau.
  static N make_reflector(const Matrix<N>& a, Index j) {
    N* x = &a(j, j);
    const Index length = a.rows - j;
    const Reals re = x->re(), im = x->im();
    const Reals tail = dot<true>(x + 1, 1, x + 1, 1, length - 1).re() + im * im;
    const Bits absent = tail < N::power_of_two(Bits{} + 17 - bias);
    const Reals flipped = N::with_sign_of(N::square_root(re * re + tail), re);
    const N gap = N::make(re + flipped, im), inverse = gap.reciprocal().zero_where(absent);
    for (Index i = 1; i < length; ++i) x[i] = x[i] * inverse;
    *x = N::make(absent ? re : -flipped);
    return (gap / flipped).zero_where(absent);
  }

  static void run(const Args& args, Group<N> group) {
    const Index m = args.m, n = args.n, k = m < n ? m : n;
    const Matrix<N> a = group.load(args.a, m, n);
    const Matrix<N> unscale = group.take(1, n), tau = group.take(1, k), sign = group.take(1, k);
    for (Index j = 0; j < n; ++j) {
      Reals largest{};
      for (Index i = 0; i < m; ++i) largest = N::larger(largest, a(i, j).largest_part());
      // The headroom leaves 2^18 rows their sum of squares; each fourfold more takes a bit.
      const int extra = m >> 18 ? (64 - __builtin_clzll(m >> 18) + 1) / 2 : 0;
      const Bits e = N::scaling_exponent(largest, bias / 2 - 11 - extra);
      for (Index i = 0; i < m; ++i) a(i, j) = a(i, j) * N::power_of_two(e);
      unscale(0, j) = N::make(N::power_of_two(-e));
    }
    for (Index j = 0; j < k; ++j) {
      tau(0, j) = make_reflector(a, j);
      reflect(a, j, tau(0, j).conj(), a, j + 1);
      sign(0, j) = N::make(a(j, j).re() < 0 ? N::all(args.positive ? -1 : 1) : N::all(1));
    }
    a.leading(k, n).each([&](Index i, Index j, N& x) {
      if (i <= j) x = x * (unscale(0, j).re() * sign(0, i).re());
    });
    if (args.q.data) {
      const Matrix<N> q = group.take(m, args.p);
      q.each([&](Index i, Index j, N& x) {
        x = i != j ? N{} : j < k ? sign(0, j) : N::constant(1);
      });
      for (Index j = k - 1; j >= 0; --j) reflect(a, j, tau(0, j), q, j);
      group.store(args.q, q);
    }
    if (args.h.data) group.store(args.h, a), group.store(args.tau, tau);
    if (args.r.data) {
      const Matrix<N> r = a.leading(args.p, n);
      r.each([](Index i, Index j, N& x) { x = i > j ? N{} : x; });
      group.store(args.r, r);
    }
  }
};

}  // namespace
