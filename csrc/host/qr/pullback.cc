// The pullback of QR, with one matrix in each lane.
#include "../blas/solve.h"
#include "../common/entry.h"

namespace {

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

DIFFQR_HOST_KERNEL(pullback, Pullback)
