// The triangular solve, with one matrix in each lane.
#include "solve.h"

#include "../common/entry.h"

namespace {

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

}  // namespace

DIFFQR_HOST_KERNEL(solve, Solve)
