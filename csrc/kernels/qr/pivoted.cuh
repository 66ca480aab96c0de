// Householder QR with column pivoting, of matrices that fit in the registers of one block.
//
// In    a      (m, n), any strides
// Out   q      (m, q_columns), row-major; optional
//       r      (r_rows, n), row-major
//       order  (1, n): column j of Q R is column order[j] of a. Whole numbers, held exactly
// Needs what Householder does, whose steps it takes, and a single block.
//
// Before step j, the column with the largest norm from row j down changes places with column j;
// the first wins a tie. That is LAPACK's rule, with norms summed afresh rather than downdated.
#pragma once
#include "../common/candidate.cuh"
#include "householder.cuh"

template <typename T, int TR, int RM, int TC, int CN, int Blocks, int Threads, int MinBlocks>
struct Pivoted {
  static_assert(Blocks == 1, "pivoting stays in one block: reduce the matrix to its R first");
  using Plain = Householder<T, TR, RM, TC, CN, Blocks, Threads, MinBlocks>;
  using R = Real<T>;
  using Matrix = typename Plain::Matrix;
  using Sums = typename Plain::Sums;
  using Shared = typename Plain::Shared;
  static constexpr int threads = Threads, min_blocks = MinBlocks;

  struct Args {
    View<T> a, q, r;
    Indices order;
    Index count, m, n, q_columns, r_rows, positive;
  };

  // The squared norms from row j down, for a step whose run starts in slot (I, C).
  template <int I, int C>
  MEMBER void square_columns(const Matrix& a, Sums& sums, int j, T (&squares)[CN]) {
#pragma unroll
    for (int c = C; c < CN; ++c) {
      R sum = 0;
#pragma unroll
      for (int i = I; i < RM; ++i) {
        sum = add_square(i < I + Plain::span && a.row(i) < j ? T(0) : a.at[i][c], sum);
      }
      squares[c] = T(sum);
    }
    sums.template reduce<Add, C>(squares);
  }

  // The pivot of step j.
  template <int I, int C>
  MEMBER int search(const Matrix& a, Sums& sums, const R (&weight)[CN], int j, int n) {
    T squares[CN];
    square_columns<I, C>(a, sums, j, squares);
    Candidate<R> best{-1, j};
#pragma unroll
    for (int c = C; c < CN; ++c) {
      const R size = fmax(root(real(squares[c])) * weight[c], R(0));  // NaN counts as zero
      best.offer(a.column(c) >= j && a.column(c) < n ? size : R(-1), a.column(c));
    }
    return best.template among<TC>();
  }

  // Exchanges entries j, which is in slot C, and p of a row.
  template <int C, typename U>
  MEMBER void exchange(U (&row)[CN], int tc, int j, int p) {
    U chosen = row[C];
#pragma unroll
    for (int c = C + 1; c < CN; ++c) chosen = c == p / TC ? row[c] : chosen;
    chosen = shuffle(chosen, p % TC, TC);
    const U displaced = shuffle(row[C], j % TC, TC);
#pragma unroll
    for (int c = C; c < CN; ++c) row[c] = c * TC + tc == p ? displaced : row[c];
    row[C] = tc == j % TC ? chosen : row[C];
  }

  // Takes k steps among the first n columns, whose sizes are their norms times `weight`. The
  // weights move with the columns, and `origin` receives where each came from.
  template <int Runs = Plain::runs>
  MEMBER void factor(Matrix& a, Sums& sums, R (&weight)[CN], float (&origin)[CN], int k, int n,
                     typename Plain::Step* steps, bool positive) {
#pragma unroll
    for (int c = 0; c < CN; ++c) origin[c] = a.column(c);
    static_for<0, Runs>([&](auto index) {
      constexpr int C = decltype(index)::value, I = C * TC / TR;
#pragma unroll 1
      for (int j = C * TC; j < lesser((C + 1) * TC, k); ++j) {
        const int p = search<I, C>(a, sums, weight, j, n);
#pragma unroll
        for (int i = 0; i < RM; ++i) exchange<C>(a.at[i], a.tc, j, p);
        exchange<C>(weight, a.tc, j, p);
        exchange<C>(origin, a.tc, j, p);
        Plain::template eliminate<I, C>(a, sums, j, steps, positive);
      }
    });
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int team = thread_index() / Plain::team_size;
    const Index b = Index(block_index()) * Plain::teams + team;
    // A spare team works on zeros, since its warp's shuffles need it.
    const bool live = b < args.count;
    const int m = live ? args.m : 0, n = args.n, k = lesser(args.m, args.n);
    auto* steps = shared.steps[team];

    Matrix a(thread_index() % Plain::team_size);
    a.load(args.a.matrix(b), m, n);
    Sums sums(shared.sums, a.tr, a.tc);
    R unscale[CN];
    float origin[CN];
    Plain::equilibrate(a, sums, unscale);
    factor(a, sums, unscale, origin, k, n, steps, args.positive);
    Plain::sync_team();  // publishes the steps

#pragma unroll
    for (int c = 0; c < CN; ++c) {
      if (live && a.tr == 0 && a.column(c) < n) args.order.write(b, a.column(c), Index(origin[c]));
    }
    R signs[RM];
#pragma unroll
    for (int i = 0; i < RM; ++i) signs[i] = a.row(i) < k ? steps[a.row(i)].sign : R(1);
    a.store(row_major(args.r.matrix(b)), live ? args.r_rows : 0, n, [&](int i, int c) {
      return Plain::below(a, i, c) ? T(0) : a.at[i][c] * (unscale[c] * signs[i]);
    });
    if (args.q) {
      Plain::expand(a, steps, k);
      Plain::form_q(a, sums, k, steps);
      a.store(row_major(args.q.matrix(b)), m, args.q_columns);
    }
  }
};
