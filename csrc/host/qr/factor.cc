// Householder QR with one matrix in each lane.
//
// In    a    (m, n)
// Out   q    (m, p), r  (p, n), h  (m, n) as LAPACK's geqrf, tau  (1, k); each optional
// Columns are scaled as in the CUDA kernel (householder.cuh), so nothing branches on a value.
#include "../common/entry.h"

namespace {

template <typename N>
struct Factor {
  using Reals = typename N::Reals;
  using Bits = typename N::Bits;
  static constexpr int bias = Format<typename N::Real>::bias;

  struct Args {
    View a, q, r, h, tau;
    Index batch, m, n, p, positive;
    template <typename F>
    void each_result(F f) const {
      f(q), f(r), f(h);
    }
  };
  static Index scratch(const Args& x) {
    return Group<N>::size(x.m, x.n) + 3 * x.n + (x.q.data ? Group<N>::size(x.m, x.p) : 0);
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (x.p + 2 * N::lanes); }

  // Applies I - tau v v^H, with v[0] taken for 1, to `Count` columns that start at y.
  template <int Count>
  [[gnu::always_inline]] static void reflect(const N* v, Index length, N tau, N* y, Index across,
                                             Prefetch<N>& prefetch) {
    prefetch.template advance<Count>();
    N weight[Count];
    const auto each = [&](auto f) {
#pragma GCC unroll 4
      for (int c = 0; c < Count; ++c) f(weight[c], y + c * across);
    };
    if (Count > 1 && length <= kLongestSum) {  // the columns hide each other's latency
      each([](N& w, N*) { w = N{}; });
      for (Index i = 1; i < length; ++i) {
        each([&, x = v[i].in_registers().conj()](N& w, N* column) { w = w + x * column[i]; });
      }
    } else {
      each([&](N& w, N* column) { w = dot<true>(v + 1, 1, column + 1, 1, length - 1); });
    }
    each([&](N& w, N* column) { w = tau * (column[0] + w), column[0] = column[0] - w; });
    for (Index i = 1; i < length; ++i) {
      each([&, x = v[i].in_registers()](N& w, N* column) { column[i] = column[i] - x * w; });
    }
  }

  // Applies a's reflector j to c's columns from `first` on.
  static void reflect(const Matrix<N> a, Index j, N tau, const Matrix<N> c, Index first,
                      Prefetch<N>& prefetch) {
    const N* v = &a(j, j);
    const Index length = a.rows - j;
    for (; first + 4 <= c.columns; first += 4)
      reflect<4>(v, length, tau, &c(j, first), c.across, prefetch);
    if (first + 3 == c.columns) reflect<3>(v, length, tau, &c(j, first), c.across, prefetch);
    if (first + 2 == c.columns) reflect<2>(v, length, tau, &c(j, first), c.across, prefetch);
    if (first + 1 == c.columns) reflect<1>(v, length, tau, &c(j, first), c.across, prefetch);
  }

  // Turns column j into its reflector and R's diagonal entry, and returns tau.
  static N make_reflector(const Matrix<N>& a, Index j) {
    N* x = &a(j, j);
    const Index length = a.rows - j;
    const Reals re = x->re(), im = x->im();
    const Reals tail = dot<true>(x + 1, 1, x + 1, 1, length - 1).re() + im * im;
    const auto absent = tail < N::power_of_two(17 - bias);
    const Reals flipped = N::with_sign_of(square_root(re * re + tail), re);
    const N gap = N::make(re + flipped, im), inverse = gap.reciprocal().zero_where(absent);
    for (Index i = 1; i < length; ++i) x[i] = x[i] * inverse;
    *x = N::make(select(absent, re, -flipped));
    return (gap / flipped).zero_where(absent);
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index m = args.m, n = args.n, k = m < n ? m : n;
    group.will_store(args.q, m, args.p);
    group.will_store(args.r, args.p, n);
    group.will_store(args.h, m, n);
    const Matrix<N> a = group.load(args.a, m, n);
    const Matrix<N> unscale = group.take(1, n), tau = group.take(1, k), sign = group.take(1, k);
    // The headroom leaves 2^18 rows their sum of squares; each fourfold more takes a bit.
    const int extra = m >> 18 ? (64 - __builtin_clzll(m >> 18) + 1) / 2 : 0;
    for (Index j = 0; j < n; ++j) {
      N* const column = &a(0, j);
      Reals largest{};
      for (Index i = 0; i < m; ++i) largest = larger(largest, column[i].largest_part());
      const Bits e = N::scaling_exponent(largest, bias / 2 - 11 - extra);
      for (Index i = 0; i < m; ++i) column[i] = column[i] * N::power_of_two(e);
      unscale(0, j) = N::make(N::power_of_two(-e));
    }
    for (Index j = 0; j < k; ++j) {
      tau(0, j) = make_reflector(a, j);
      reflect(a, j, tau(0, j).conj(), a, j + 1, group.prefetch);
      sign(0, j) = N::make(select(a(j, j).re() < 0, args.positive ? -1 : 1, 1));
    }
    for (Index j = 0; j < n; ++j) {
      const Index rows = j < k ? j + 1 : k;
      for (Index i = 0; i < rows; ++i) a(i, j) = a(i, j) * (unscale(0, j).re() * sign(0, i).re());
    }
    if (args.q.data) {
      const Matrix<N> q = group.take(m, args.p);
      for (Index j = k; j < args.p; ++j) {
        for (Index i = 0; i < m; ++i) q(i, j) = N::make(i == j);
      }
      for (Index j = k - 1; j >= 0; --j) {
        reflect(a, j, tau(0, j), q, j + 1, group.prefetch);
        // Column j was the identity's until now, so its reflection needs no sum.
        const N weight = tau(0, j) * sign(0, j).re();
        for (Index i = 0; i < j; ++i) q(i, j) = N{};
        q(j, j) = sign(0, j) - weight;
        for (Index i = j + 1; i < m; ++i) q(i, j) = N{} - a(i, j) * weight;
      }
      group.store(args.q, q);
    }
    if (args.h.data) group.store(args.h, a), group.store(args.tau, tau);
    if (args.r.data) {
      for (Index j = 0; j < k; ++j) {
        for (Index i = j + 1; i < args.p; ++i) a(i, j) = N{};
      }
      group.store(args.r, a.leading(args.p, n));
    }
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(factor, Factor)
