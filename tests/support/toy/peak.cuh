// Scales each matrix so that its longest column has norm 1. One thread a matrix.
//
// In    x  (m, n), with n > 0
// Out   norm  and  column, the first of the longest;  unit  (m, n)
#include "common/candidate.cuh"
#include "common/view.cuh"

template <typename T>
struct Peak {
  static constexpr int threads = 64, min_blocks = 1;
  struct Args {
    View<T> x;
    View<Real<T>> norm;
    Indices column;
    View<T> unit;
    Index count, m, n;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const Index b = Index(block_index()) * threads + thread_index();
    if (b >= args.count) return;
    const View<T> x = args.x.matrix(b);
    Real<T> most = -1;
    for (Index j = 0; j < args.n; ++j) {
      Real<T> squares = 0;
      for (Index i = 0; i < args.m; ++i) squares = add_square(x.read(i, j), squares);
      if (most == most && !(squares <= most)) most = squares, args.column.write(b, 0, j);
    }
    const Real<T> norm = args.norm.matrix(b).at(0, 0) = root(most);
    for (Index i = 0; i < args.m; ++i) {
      for (Index j = 0; j < args.n; ++j) args.unit.matrix(b).at(i, j) = x.read(i, j) * (1 / norm);
    }
  }
};
