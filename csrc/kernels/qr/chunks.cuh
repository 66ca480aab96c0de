// What the kernels of QR's two derivative rules share. Q is m x p with p <= B, and R is p x n.
//
// Tall and wide matrices stream through in B x B chunks. `Share` teams take the chunks of a tall
// matrix in turn, and each repeats the small algebra. If several blocks do, Q^H Y comes as `gram`.
#pragma once
#include "../common/square.cuh"
#include "pivots.cuh"

template <typename T>
struct PullbackViews {
  View<T> q_bar, r_bar, x_bar;
};
template <typename T>
struct PushforwardViews {
  View<T> dx, dq, dr;
};
template <typename T, typename Others>
struct RuleArgs {
  View<T> q, r, gram;
  Index count, pieces;  // matrices, and blocks for each
  Index m, p, n;
  Tolerances tolerances;
  Others others;
};

// The same as in pivots.cuh, for an R in shared memory whose rows' maxima are known.
template <typename T, int B>
DEVICE T masked_inverse(const View<T>& q, const Square<T, B>& r, const Real<T>* row_max, int j,
                        Tolerances tolerances) {
  Real<T> column_max = 0, trailing_max = 0;
#pragma unroll 8
  for (int i = 0; i < B; ++i) {
    column_max = fmax(column_max, magnitude(r.at[i][j]));
    trailing_max = fmax(trailing_max, i >= j ? row_max[i] : Real<T>(0));
  }
  return masked_inverse(
      q, r.at[j][j], j, column_max, trailing_max, tolerances, [&](int i) { return row_max[i]; },
      [&](int i) { return r.at[i][j]; });
}

template <typename T, int B, int TR, int TC, int Threads, int Share, bool Tall, typename Args>
struct Chunks {
  using R = Real<T>;
  static constexpr int team_size = TR * TC, teams = Threads / team_size;
  using Matrix = Tile<T, TR, B / TR, TC, B / TC>;
  static_assert(Share == 1 || (Tall && Share == teams), "only a whole block can share a tall Q");

  struct Scratch {
    Square<T, B> x, y[Tall ? 2 : 1];
    T inverse[B];
    R row_max[B];
  };
  struct Shared {
    Scratch team[teams];
  };

  const Args& args;
  Scratch& own;
  const int member;
  const Index b, first_row, m;  // m is zero for a spare team, which then works on zeros
  const int p;

  DEVICE Matrix chunk(const View<T>& view, Index i, Index j, Index rows, Index columns) const {
    Matrix tile(member);
    tile.load(view.matrix(b).from(i, j), covered(rows - i, B), covered(columns - j, B));
    return tile;
  }
  DEVICE Matrix rows_of(const View<T>& view, Index i) const { return chunk(view, i, 0, m, p); }
  DEVICE Matrix columns_of(const View<T>& view, Index j) const {
    return chunk(view, 0, j, m ? p : 0, args.n);
  }
  DEVICE Index row_step() const { return args.pieces * Share * B; }

  // Q^H Y, for the chunk from column j on of a `y` with that many columns. No `y` is zero.
  DEVICE Matrix overlap(const Shared& shared, const View<T>& y, Index j, Index columns) const {
    if (Tall && args.gram) return chunk(args.gram, 0, 0, m ? p : 0, p);
    Matrix sum(member);
    sum.clear();
    if (!y) return sum;
    for (Index i = 0; i < (Tall ? args.m : 1); i += row_step()) {
      Matrix q = rows_of(args.q, first_row + i), other = chunk(y, first_row + i, j, m, columns);
      own.x.put_transposed(q);
      own.y[0].put_transposed(other);
      sync_block();  // publishes the chunks
      add_product<true, false>(sum, own.x, own.y[0], covered(args.m - i, B));
      sync_block();  // frees them
    }
    if constexpr (Share > 1) {
      own.x.put(sum);
      sync_block();  // publishes each team's sum
      sum.clear();
      for (int team = 0; team < teams; ++team) {
        sum.each([&](int i, int c) {
          sum.at[i][c] = sum.at[i][c] + shared.team[team].x.at[sum.row(i)][sum.column(c)];
        });
      }
      sync_block();  // frees them
    }
    return sum;
  }

  // Leaves R's first chunk in y[0], and its rows' maxima. Adds Rbar R^H to `sum`, given an Rbar.
  DEVICE void scan_r(Matrix& sum, const View<T>& r_bar) const {
    R row_max[B / TR] = {};
    for (Index j = Tall ? 0 : (args.n - 1) / B * B; j >= 0; j -= B) {
      Matrix r = columns_of(args.r, j);
      if (r_bar) {
        Matrix other = columns_of(r_bar, j);
        own.x.put(other);
      }
      own.y[0].put(r);
      r.each([&](int i, int c) { row_max[i] = fmax(row_max[i], magnitude(r.at[i][c])); });
      sync_block();  // publishes the chunks
      if (r_bar) add_product<false, true>(sum, own.x, own.y[0], covered(args.n - j, B));
      sync_block();  // frees them
    }
#pragma unroll
    for (int i = 0; i < B / TR; ++i) {
#pragma unroll
      for (int mask = 1; mask < TC; mask *= 2) {
        row_max[i] = fmax(row_max[i], shuffle_xor(row_max[i], mask));
      }
      if (sum.tc == 0) own.row_max[sum.row(i)] = row_max[i];
    }
  }

  DEVICE void invert_pivots(int k) const {
    for (int j = member; j < k; j += team_size) {
      own.inverse[j] = masked_inverse(args.q.matrix(b), own.y[0], own.row_max, j, args.tolerances);
    }
  }

  MEMBER Chunks of_this_thread(const Args& args, Shared& shared) {
    const int team = thread_index() / team_size;
    const unsigned pieces = Tall ? args.pieces : 1;
    const Index b = Index(block_index() / pieces) * (teams / Share) + team / Share;
    return {args,
            shared.team[team],
            thread_index() % team_size,
            b,
            (Index(block_index() % pieces) * Share + team % Share) * B,
            b < args.count ? args.m : 0,
            int(args.p)};
  }
};
