// Products and sums, with one matrix in each lane.
#include "products.h"

#include "../common/entry.h"

namespace {

// C = A B, for A (m, k) and B (k, n).
template <typename N>
struct Product {
  struct Args {
    View a, b, c;
    Index batch, m, k, n;
    template <typename F>
    void each_result(F f) const {
      f(c);
    }
  };
  static Index scratch(const Args& x) {
    return Group<N>::size(x.m, x.k) + Group<N>::size(x.k, x.n) + Group<N>::size(x.m, x.n);
  }
  static double cost(const Args& x) { return double(x.m) * x.n * (x.k + 2 * N::lanes); }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    group.will_store(args.c, args.m, args.n);
    const Matrix<N> a = group.load(args.a, args.m, args.k), b = group.load(args.b, args.k, args.n);
    const Matrix<N> c = group.take(args.m, args.n);
    multiply<false, false>(a, b, false, group.prefetch,
                           [&](Index i, Index j, N x) { c(i, j) = x; });
    group.store(args.c, c);
  }
};

// The sum of the n entries of a row.
template <typename N>
struct Sum {
  struct Args {
    View terms, sum;
    Index batch, m, n;
    template <typename F>
    void each_result(F) const {}
  };
  static Index scratch(const Args& x) { return x.n + 1; }
  static double cost(const Args& x) { return double(x.n) * 2 * N::lanes; }

  DIFFQR_ROUTINE static void run(const Args& args, Group<N>& group) {
    const Matrix<N> terms = group.load(args.terms, 1, args.n), sum = group.take(1, 1);
    const N one = N::make(1);
    sum(0, 0) = dot<false>(&one, 0, terms.data, terms.across, args.n);
    group.store(args.sum, sum);
  }
};

}  // namespace

DIFFQR_HOST_KERNEL(product, Product)
DIFFQR_HOST_KERNEL(sum, Sum)
