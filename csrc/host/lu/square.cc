// All that follows from the guarded LU of a square matrix, with one matrix in each lane.
// `diffqr/ops/lu/_guard.py` explains the guard, and `_determinants.py` the cofactors.
//
// In    a    (n, n), b  (n, l)
// Out   lu   (n, n), p, q  (1, n), with a[p][:, q] = L U
//       x    (n, l), with a x = b
//       inverse, adjugate  (n, n); one of them at most
//       sign, logabsdet (real), det  (1, 1)
// Each but `a` is optional.
#include "../common/entry.h"
#include "determinant.h"

namespace {

template <typename N>
struct Square {
  using Reals = typename N::Reals;
  using Mask = typename N::Mask;
  struct Args {
    View a, b, lu;
    Indices p, q;
    View x, inverse, adjugate, sign, logabsdet, det;
    Index batch, m, n, l, growth_limit;  // m = n
    template <typename F>
    void each_result(F f) const {
      f(lu), f(x), f(inverse), f(adjugate);
    }
  };
  static Index scratch(const Args& x) {
    const Index columns = x.inverse.data || x.adjugate.data ? 2 * x.n : 2 * x.l;
    return 2 * Factors<N>::size(x.n, x.n) + x.n + 1 + Group<N>::size(x.n, columns);
  }
  static double cost(const Args& x) {
    const Index l = x.inverse.data || x.adjugate.data ? x.n : x.l;
    return double(x.n) * (x.n + l) * (x.n + 2 * N::lanes);
  }

  static void take_lanes(Mask lanes, const Matrix<N>& to, const Matrix<N>& from) {
    to.each([&](Index i, Index j, N& x) { x = choose(lanes, from(i, j), x); });
  }

  // Factors anew the lanes whose entries grew. `units` has the size of each column of a. Returns
  // whether there were any. The copy of the group gives its scratch back.
  DIFFQR_ROUTINE static bool guard(const Args& args, Group<N> group, Factors<N>& f,
                                   const Matrix<N>& units, Mask bad) {
    Reals grew{};
    for (Index j = 0; j < args.n; ++j) {
      const Reals size = Reals::from_bits(largest_bits(block(f.lu, 0, j, j + 1, 1)));
      grew = select(size / Reals(args.growth_limit) <= units(j, 0).re(), grew, 1);
    }
    const Mask lanes = 0 < select(bad, 0, grew);
    if (!any(lanes)) return false;
    Factors<N> other(group, args.a, args.n, args.n);
    other.pivot_completely(&units);
    spoil(other.lu, is_not_finite<N>(largest_bits(other.lu)));
    take_lanes(lanes, f.lu, other.lu), take_lanes(lanes, f.p, other.p);
    take_lanes(lanes, f.q, other.q);
    f.sign = select(lanes, other.sign, f.sign);
    return true;
  }

  // L^-1 times the rows of the identity in the order p.
  static void invert_lower(const Factors<N>& f, const Matrix<N>& x, Prefetch<N>& prefetch) {
    x.each([&](Index i, Index j, N& z) { z = N::make(select(is_index(f.p(i, 0), j), 1, 0)); });
    substitute(f.lu, Part::lower, Diagonal::unit, x, prefetch);
  }

  // The adjugate at any rank, for those lanes of `adjugate`. `work` has the same shape.
  DIFFQR_ROUTINE static void mend_adjugate(const Args& args, Group<N> group, Mask lanes,
                                           const Matrix<N> adjugate, const Matrix<N> work) {
    const Index n = args.n;
    Factors<N> f(group, args.a, n, n);
    f.pivot_completely(nullptr);
    invert_lower(f, work, group.prefetch);
    for (Index i = 0; i < n; ++i) {
      Scaled<N>(f, i).multiply(block(work, i, 0, 1, n));
      const Divisor<N> pivot(one_if_zero(f.lu(i, i)));
      for (Index j = i + 1; j < n; ++j) f.lu(i, j) = f.lu(i, j) / pivot;
    }
    substitute(f.lu, Part::upper, Diagonal::unit, work, group.prefetch);
    permute_rows<true>(f.lu, work, f.q);
    take_lanes(lanes, adjugate, f.lu);
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index n = args.n, l = args.l;
    const View& whole = args.adjugate.data ? args.adjugate : args.inverse;
    group.will_store(args.lu, n, n);
    group.will_store(args.x, n, l);
    group.will_store(whole, n, n);
    Factors<N> f(group, args.a, n, n);
    const Matrix<N> units = group.take(1, n).transposed(), number = group.take(1, 1);
    typename N::Bits largest{};
    for (Index j = 0; j < n; ++j) {
      const typename N::Bits size = largest_bits(block(f.lu, 0, j, n, 1));
      units(j, 0) = N::make(Reals::from_bits(size)), largest = larger(largest, size);
    }
    const Mask bad = is_not_finite<N>(largest);
    f.pivot_by_rows(group.prefetch);
    const bool reordered = guard(args, group, f, units, bad);
    spoil(f.lu, bad);
    if (args.lu.data) {
      group.store(args.lu, f.lu);
      store_order(group, args.p, f.p), store_order(group, args.q, f.q);
    }

    // Finishes a solve in `work`, and returns it or `spare`, whichever has the result.
    const auto back = [&](const Matrix<N>& work, const Matrix<N>& spare) {
      substitute(f.lu, Part::upper, Diagonal::stored, work, group.prefetch);
      if (reordered) permute_rows<true>(spare, work, f.q);
      return reordered ? spare : work;
    };
    if (args.x.data) {
      const Matrix<N> b = group.load(args.b, n, l), work = group.take(n, l);
      permute_rows<false>(work, b, f.p);
      substitute(f.lu, Part::lower, Diagonal::unit, work, group.prefetch);
      return group.store(args.x, back(work, b));
    }
    const Scaled<N> det(f);
    if (whole.data) {
      const Matrix<N> work = group.take(n, n), spare = group.take(n, n);
      invert_lower(f, work, group.prefetch);
      const Matrix<N> x = back(work, spare);
      if (args.adjugate.data) {
        const Mask failed = is_not_finite<N>(largest_bits(x));
        const Mask singular = 0 < select(bad, 0, select(failed, Reals(1), 0));
        det.multiply(x);
        if (any(singular)) mend_adjugate(args, group, singular, x, reordered ? work : spare);
      }
      group.store(whole, x);
    }
    if (args.det.data) {
      number(0, 0) = N::make(1);
      det.multiply(number);
      group.store(args.det, number);
    }
    if (args.sign.data) {
      number(0, 0) = det.sign();
      group.store(args.sign, number);
      const Index step = args.logabsdet.batch;
      auto* const out = static_cast<typename N::Real*>(args.logabsdet.data);
      det.logarithms(out + group.first() * step, step, group.count());
    }
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(lu_square, Square)
