// A product with packed reflectors, with one matrix in each lane.
//
// In    h    (m, k), read below the diagonal; tau  (1, k)
//       c    (m, n); if absent, the identity, and `adjoint` must be false
// Out   out  (m, n): Q C, or Q^H C
#include "../common/entry.h"
#include "householder.h"

namespace {

template <typename N>
struct Reflect {
  struct Args {
    View h, tau, c, out;
    Index batch, m, n, k, adjoint;
    template <typename F>
    void each_result(F f) const {
      f(out);
    }
  };
  static Index scratch(const Args& x) { return Group<N>::size(x.m, x.k + x.n) + x.k; }
  static double cost(const Args& x) { return double(x.m) * (x.n + x.k) * (x.k + 2 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Index m = args.m, n = args.n, k = args.k;
    group.will_store(args.out, m, n);
    const Matrix<N> h = group.load(args.h, m, k), tau = group.load(args.tau, 1, k);
    const Matrix<N> c = args.c.data ? group.load(args.c, m, n) : group.take(m, n);
    if (!args.c.data) c.each([](Index i, Index j, N& x) { x = N::make(i == j); });
    for (Index step = 0; step < k; ++step) {
      const Index j = args.adjoint ? step : k - 1 - step;
      const N weight = args.adjoint ? tau(0, j).conj() : tau(0, j);
      Householder<N>::reflect(h, j, weight, c, args.c.data ? 0 : j, group.prefetch);
    }
    group.store(args.out, c);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(reflect, Reflect)
