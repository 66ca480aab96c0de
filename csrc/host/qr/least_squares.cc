// Least squares at any rank, with one matrix in each lane.
// `diffqr/ops/qr/_lstsq.py` derives the steps, and names W, Z, U and y.
//
// In    a  (m, n), b  (m, sides)
// Out   x  (n, sides); residuals  (1, sides), real; rank  (1, 1)
// With `full_rank` there is no pivoting, and the rank is taken to be min(m, n).
#include "../common/entry.h"
#include "householder.h"

namespace {

template <typename N>
struct LeastSquares {
  using R = typename N::Real;
  using Reals = typename N::Reals;
  using Bits = typename N::Bits;
  using Steps = Householder<N>;
  enum Tag { kWeight, kUnscale, kNorm, kOrigin, kTags };  // the rows that move with a's columns

  struct Args {
    View a, b, x, residuals;
    Indices rank;
    Index batch, m, n, sides, full_rank;
    double rtol, noise;
    template <typename F>
    void each_result(F f) const {
      f(x);
    }
  };
  static Index scratch(const Args& x) {
    const auto size = Group<N>::size;
    const Index k = x.m < x.n ? x.m : x.n;
    return 2 * size(x.m, x.n + x.sides) + size(x.n, k + 3 * x.sides) + 12 * (x.n + 1) + x.sides;
  }
  static double cost(const Args& x) {
    return double(x.m) * (x.n + x.sides) * (2 * x.n + 2 * N::lanes);
  }

  static R& part(N& x, int p, int lane) { return reinterpret_cast<R*>(&x.part[p])[lane]; }
  static auto is_zero(N x) { return N::absolute(x.re()) <= 0; }

  // These are called from several places, and are compiled once.
  DIFFQR_ROUTINE static void equilibrate(const Matrix<N>& a, const Matrix<N>& unscale) {
    Steps::equilibrate(a, unscale);
  }
  DIFFQR_ROUTINE static void reflect(const Matrix<N>& a, Index j, N tau, const Matrix<N>& c,
                                     Index first, Group<N>& group) {
    Steps::reflect(a, j, tau, c, first, group.prefetch);
  }
  DIFFQR_ROUTINE static N eliminate(const Matrix<N>& a, Index j, Group<N>& group) {
    const N tau = Steps::make_reflector(a, j);
    reflect(a, j, tau.conj(), a, j + 1, group);
    return tau;
  }
  DIFFQR_ROUTINE static N sum_products(const N* x, Index step, const N* y, Index n) {
    return dot<false>(x, step, y, 1, n);
  }
  DIFFQR_ROUTINE static N sum_overlaps(const N* x, const N* y, Index n) {
    return dot<true>(x, 1, y, 1, n);
  }

  // y = R11^-1 y, with zeros at the dead pivots, where `inverse` is zero.
  static void substitute(const Matrix<N>& r, const Matrix<N>& inverse, N* y) {
    for (Index k = inverse.columns, i = k - 1; i >= 0; --i) {
      const N rest = y[i] - sum_products(&r(i, i + 1), r.across, y + i + 1, k - i - 1);
      y[i] = (rest * inverse(0, i).re()).zero_where(is_zero(inverse(0, i)));
    }
  }

  // The shortest x with W x = y, given `w` = W^H. If `masked`, a zero row of W is no equation.
  DIFFQR_ROUTINE static void shorten(const Matrix<N>& w, const Matrix<N>& y, const Matrix<N>& x,
                                     bool masked, Group<N>& group) {
    const Index k = w.columns;
    const Matrix<N> unscale = group.take(1, k), tau = group.take(1, k);
    equilibrate(w, unscale);
    x.each([](Index, Index, N& entry) { entry = N{}; });
    for (Index j = 0; j < k; ++j) {
      tau(0, j) = eliminate(w, j, group);
      for (Index i = 0; i <= j; ++i) w(i, j) = w(i, j) * unscale(0, j).re();
      for (Index side = 0; side < x.columns; ++side) {
        const N quotient = (y(j, side) - sum_overlaps(&w(0, j), &x(0, side), j)) / w(j, j).re();
        x(j, side) = masked ? quotient.zero_where(is_zero(w(j, j))) : quotient;
      }
    }
    for (Index j = k - 1; j >= 0; --j) reflect(w, j, tau(0, j), x, 0, group);
  }

  // W^H: exact ones and zeros in the live columns of W, and no entry of K as small as noise.
  static Matrix<N> constraints(const Args& args, const Matrix<N>& r, const Matrix<N>& inverse,
                               const Matrix<N>& tags, Group<N>& group) {
    const Index k = inverse.columns;
    const Matrix<N> w = group.take(r.columns, k), column = group.take(k, 1);
    for (Index j = 0; j < r.columns; ++j) {
      const auto dead = is_zero(j < k ? inverse(0, j) : N{});
      for (Index i = 0; i < k; ++i) column(i, 0) = i <= j ? r(i, j) : N{};
      if (any(dead)) substitute(r, inverse, column.data);
      for (Index i = 0; i < k; ++i) {
        const N entry = column(i, 0).conj().zero_where(column(i, 0).magnitude() <= R(args.noise));
        w(j, i) = choose(dead, entry, N::make(i == j)) * tags(kNorm, j).re();
      }
    }
    return w;
  }

  // Destroys `a` and `y`, which is b at first. Returns the rank.
  static Reals solve(const Args& args, const Matrix<N>& a, const Matrix<N>& y, const Matrix<N>& x,
                     Group<N>& group) {
    const Index m = args.m, n = args.n, k = m < n ? m : n;
    const Matrix<N> tags = group.take(kTags, n), sizes = group.take(1, n);
    const Matrix<N> unscale = group.take(1, args.sides), inverse = group.take(1, k);
    equilibrate(a, {&tags(kUnscale, 0), 1, n, tags.down, tags.across});
    equilibrate(y, unscale);
    for (Index j = 0; j < n; ++j) {
      const Reals norm = square_root(sum_overlaps(&a(0, j), &a(0, j), m).re());
      tags(kWeight, j) = N::make(select(norm <= 0, 0, 1 / norm));
      tags(kNorm, j) = tags(kUnscale, j) * norm, tags(kOrigin, j) = Steps::tag(j);
    }
    for (Index j = 0; j < k; ++j) {
      if (!args.full_rank) Steps::bring_pivot(a, j, tags, sizes);
      reflect(a, j, eliminate(a, j, group).conj(), y, 0, group);
    }
    for (Index j = 0; j < n; ++j) {
      for (Index i = 0; i <= j && i < k; ++i) a(i, j) = a(i, j) * tags(kWeight, j).re();
    }
    const Reals limit = args.full_rank ? -1 : N::absolute(a(0, 0).re()) * R(args.rtol);
    Reals rank{};
    for (Index j = 0; j < k; ++j) {
      const auto dead = N::absolute(a(j, j).re()) <= limit;
      inverse(0, j) = N::make(select(dead, 0, 1 / a(j, j).re()));
      rank = rank + select(dead, 0, 1);
    }
    for (Index side = 0; side < args.sides; ++side) substitute(a, inverse, &y(0, side));

    const Matrix<N> ordered = group.take(n, args.sides);
    if (k == n) {  // the ratio of two scales can leave the range, so it comes in halves
      ordered.each([&](Index j, Index side, N& entry) {
        const Bits e = (N::bits(unscale(0, side).re()) - N::bits(tags(kUnscale, j).re())) >>
                       Format<R>::mantissa;
        entry = y(j, side) * tags(kWeight, j).re() * N::power_of_two(e >> 1) *
                N::power_of_two(e - (e >> 1));
      });
    }
    if (const auto deficient = rank < R(n); any(deficient)) {
      const Matrix<N> shortest = group.take(n, args.sides);
      y.leading(k, args.sides).each([&](Index, Index side, N& entry) {
        entry = entry * unscale(0, side).re();
      });
      shorten(constraints(args, a, inverse, tags, group), y, shortest, true, group);
      ordered.each([&](Index j, Index side, N& entry) {
        entry = k == n ? choose(deficient, shortest(j, side), entry) : shortest(j, side);
      });
    }
    ordered.each([&](Index j, Index side, N& entry) {
      for (int lane = 0; lane < N::lanes; ++lane) {
        N& to = x(Steps::number(tags(kOrigin, j), lane), side);
        for (int p = 0; p < N::parts; ++p) part(to, p, lane) = part(entry, p, lane);
      }
    });
    return rank;
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index m = args.m, n = args.n, sides = args.sides;
    group.will_store(args.x, n, sides);
    const Matrix<N> a = group.load(args.a, m, n), b = group.load(args.b, m, sides);
    const Matrix<N> x = group.take(n, sides);
    N rank = N::make(R(m < n ? m : n));
    if (m == 0 || n == 0) {
      x.each([](Index, Index, N& entry) { entry = N{}; });
    } else if (args.full_rank && m < n) {
      const Matrix<N> w = group.take(n, m);
      w.each([&](Index i, Index j, N& entry) { entry = a(j, i).conj(); });
      shorten(w, b, x, false, group);
    } else {
      const Matrix<N> work = group.take(m, n), y = group.take(m, sides);
      work.each([&](Index i, Index j, N& entry) { entry = a(i, j); });
      y.each([&](Index i, Index j, N& entry) { entry = b(i, j); });
      rank = N::make(solve(args, work, y, x, group));
    }
    group.store(args.x, x);
    for (int lane = 0; lane < group.count(); ++lane) {
      args.rank.write(group.first() + lane, 0, part(rank, 0, lane));
    }
    for (Index side = 0; side < sides; ++side) {
      N* const misses = &b(0, side);
      for (Index i = 0; i < m; ++i) {
        misses[i] = misses[i] - sum_products(&a(i, 0), a.across, &x(0, side), n);
      }
      N squares = sum_overlaps(misses, misses, m);
      R* to = static_cast<R*>(args.residuals.data) + side * args.residuals.col;
      for (int lane = 0; lane < group.count(); ++lane) {
        to[(group.first() + lane) * args.residuals.batch] = part(squares, 0, lane);
      }
    }
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(least_squares, LeastSquares)
