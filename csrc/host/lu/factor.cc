// LU with one matrix in each lane.
//
// In    a    (m, n)
// Out   lu   (m, n), p  (1, m), with a[p] = L U
//       q    (1, n), optional. It asks for complete pivoting of a square a: a[p][:, q] = L U
#include "../common/entry.h"
#include "elimination.h"

namespace {

template <typename N>
struct Factor {
  struct Args {
    View a, lu;
    Indices p, q;
    Index batch, m, n;
    template <typename F>
    void each_result(F f) const {
      f(lu);
    }
  };
  static Index scratch(const Args& x) { return Factors<N>::size(x.m, x.n); }
  static double cost(const Args& x) {
    return double(x.m) * x.n * ((x.m < x.n ? x.m : x.n) + 2 * N::lanes);
  }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    group.will_store(args.lu, args.m, args.n);
    Factors<N> f(group, args.a, args.m, args.n);
    const auto bad = is_not_finite<N>(largest_bits(f.lu.transposed()));
    if (args.q.data) {
      f.pivot_completely(nullptr);
      store_order(group, args.q, f.q);
    } else {
      f.pivot_by_rows(group.prefetch);
    }
    spoil(f.lu, bad);
    group.store(args.lu, f.lu);
    store_order(group, args.p, f.p);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(lu_factor, Factor)
