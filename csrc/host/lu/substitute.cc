// Solving from factors A[p][:, q] = L U, with one matrix in each lane.
//
// In    lu   (n, n), p  (1, n), q  (1, n), b  (n, l). Without q, the columns are in order
//       y    (n, l), optional
// Out   x    (n, l), with A x = b or A^H x = b. It is NaN unless p is a permutation
//       outer  (n, n), with y: -x y^H, which is the cotangent of A in the pullback of A y = c
#include "../blas/products.h"
#include "../common/entry.h"
#include "elimination.h"

namespace {

template <typename N>
struct Substitute {
  struct Args {
    View lu;
    Indices p, q;
    View b, y, x, outer;
    Index batch, m, n, l, adjoint;  // m = n
    template <typename F>
    void each_result(F f) const {
      f(x), f(outer);
    }
  };
  static Index scratch(const Args& x) {
    return Factors<N>::size(x.n, x.n) + x.n + 3 * Group<N>::size(x.n, x.l);
  }
  static double cost(const Args& x) { return double(x.n) * (x.n + x.l) * (x.l + 2 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index n = args.n, l = args.l;
    group.will_store(args.x, n, l);
    group.will_store(args.outer, n, n);
    View stored = args.lu;
    stored.conjugated ^= args.adjoint;
    const Factors<N> f(group, stored, n, n);
    const Matrix<N> marks = group.take(1, n).transposed();
    const Matrix<N> x = group.load(args.b, n, l), work = group.take(n, l);
    const auto invalid = load_order(group, args.p, f.p, marks);
    if (args.q.data) {
      load_order(group, args.q, f.q, marks);
    } else {
      count_up(f.q);
    }
    const Matrix<N> t = args.adjoint ? f.lu.transposed() : f.lu;
    permute_rows<false>(work, x, args.adjoint ? f.q : f.p);
    substitute(t, Part::lower, args.adjoint ? Diagonal::stored : Diagonal::unit, work,
               group.prefetch);
    substitute(t, Part::upper, args.adjoint ? Diagonal::unit : Diagonal::stored, work,
               group.prefetch);
    permute_rows<true>(x, work, args.adjoint ? f.p : f.q);
    spoil(x, invalid);
    group.store(args.x, x);
    if (!args.outer.data) return;
    multiply<false, true>(x, group.load(args.y, n, l).transposed(), false, group.prefetch,
                          [&](Index i, Index j, N z) { f.lu(i, j) = -z; });
    group.store(args.outer, f.lu);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(lu_substitute, Substitute)
