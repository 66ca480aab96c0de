// The pullback of QR, with one matrix in each lane.
#include <limits>

#include "../blas/solve.h"
#include "../common/entry.h"

namespace {

// The pullback, in the form of pullback.cuh: q, q_bar (m, p); r, r_bar (p, n); x_bar (m, n).
// If q and q_bar are some rows of taller matrices, `gram` (p, p) is Q^H Qbar over all the rows,
// and `top` (p, p) has the first rows of Q.
template <typename N>
struct Pullback {
  using Reals = typename N::Reals;
  struct Args {
    View q, r, q_bar, r_bar, x_bar, gram, top;
    Index batch, m, p, n;
    double rtol, cutoff;
    template <typename F>
    void each_result(F f) const {
      f(x_bar);
    }
  };
  static Index scratch(const Args& x) {
    const auto size = Group<N>::size;
    return 2 * size(x.m, x.p) + 3 * size(x.p, x.n) + (x.top.data ? 2 : 1) * size(x.p, x.p) +
           size(x.m, x.n) + x.p;
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (3 * x.p + 4 * N::lanes); }

  static bool any(typename N::Mask mask) {
    long found = 0;
    for (int r = 0; r < N::registers; ++r) {
      for (int l = 0; l < Reals::width; ++l) found |= mask.at[r][l];
    }
    return found;
  }

  // The weight in rows j and below of Q's column l, where R_lj is the largest above the pivot.
  static Reals share(const Matrix<N>& top, const Matrix<N>& r, Index j) {
    Reals largest{}, found{};
    for (Index l = 0; l < j; ++l) {
      Reals rest = 1;
      for (Index i = 0; i < j; ++i) rest = rest - top(i, l).squared();
      const Reals size = r(l, j).magnitude();
      found = select(largest < size, rest, found), largest = larger(largest, size);
    }
    return found;
  }

  // 1 / conj(R_jj), or zero for a dead pivot. The tests are those of pivots.cuh.
  static void invert_pivots(const Args& args, const Matrix<N>& top, const Matrix<N>& r,
                            const Matrix<N>& inverse) {
    using Real = typename N::Real;
    constexpr Real smallest = std::numeric_limits<Real>::min();
    const Reals rtol = args.rtol, root_eps = __builtin_sqrt(std::numeric_limits<Real>::epsilon());
    Reals trailing{};
    for (Index j = inverse.columns - 1; j >= 0; --j) {
      const Reals size = r(j, j).magnitude();
      Reals column = size, limit = args.rtol > 0 ? smallest : 0;
      for (Index c = j; c < r.columns; ++c) trailing = larger(trailing, r(j, c).magnitude());
      for (Index i = 0; i < j; ++i) column = larger(column, r(i, j).magnitude());
      if (const auto small = size <= rtol * column; any(small)) {
        const Reals lost = Reals(smallest * (1 << 20)) * (column + 1);
        limit = select(small, larger(rtol * trailing, lost), limit);
        if (const Reals deep = rtol * root_eps * column; any(size <= deep)) {
          limit = select(root_eps < share(top, r, j), larger(limit, deep), limit);
        }
      }
      inverse(0, j) = r(j, j).conj().reciprocal().zero_where(size <= limit);
    }
    for (Index j = 0; args.cutoff > 0 && j < inverse.columns; ++j) {
      const Reals limit = Reals(args.cutoff) * trailing;
      inverse(0, j) = inverse(0, j).zero_where(r(j, j).magnitude() <= limit);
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
    invert_pivots(args, args.top.data ? group.load(args.top, p, p) : q, r, inverse);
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
