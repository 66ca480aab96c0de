// The pullback of QR in one kernel, where Q has at most B columns.
//
// In    q, q_bar  (m, p); r, r_bar  (p, n). Any strides; either cotangent may be absent
//       gram      (p, p), optional: Q^H Qbar, for a matrix so tall that several blocks share it
// Out   x_bar     (m, n), row-major
//
// With G = Q^H Qbar, M = Rbar R^H - G and N = low(M^H - M), the projector in the rule folds in:
//   square Q   Xbar = Q (Rbar + [N R1^-H, 0])
//   tall Q     Xbar = Q (Rbar + (N - G) R^-H) + Qbar R^-H
// Tall and wide matrices stream through in B x B chunks. `Share` teams take the chunks of a tall
// matrix in turn, and each repeats the small algebra.
#pragma once
#include "../common/square.cuh"
#include "pivots.cuh"

template <typename T, int B, int TR, int TC, int Threads, int MinBlocks, int Share, bool Tall>
struct Pullback {
  using R = Real<T>;
  static constexpr int threads = Threads, min_blocks = MinBlocks;
  static constexpr int team_size = TR * TC, teams = Threads / team_size;
  using Matrix = Tile<T, TR, B / TR, TC, B / TC>;
  static_assert(Share == 1 || (Tall && Share == teams), "only a whole block can share a tall Q");

  struct Args {
    View<T> q, r, q_bar, r_bar, gram, x_bar;
    Index count, pieces;  // matrices, and blocks for each
    Index m, p, n;
    Tolerances tolerances;
  };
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

  DEVICE Matrix gram(const Shared& shared) const {
    if (Tall && args.gram) return chunk(args.gram, 0, 0, m ? p : 0, p);
    Matrix sum(member);
    sum.clear();
    if (!args.q_bar) return sum;
    for (Index i = 0; i < (Tall ? args.m : 1); i += row_step()) {
      Matrix q = rows_of(args.q, first_row + i), q_bar = rows_of(args.q_bar, first_row + i);
      own.x.put_transposed(q);
      own.y[0].put_transposed(q_bar);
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

  // Adds Rbar R^H to `sum`. Leaves R's first chunk in y[0], and its rows' maxima.
  DEVICE void add_r_term(Matrix& sum) const {
    R row_max[B / TR] = {};
    for (Index j = Tall ? 0 : (args.n - 1) / B * B; j >= 0; j -= B) {
      Matrix r = columns_of(args.r, j);
      if (args.r_bar) {
        Matrix r_bar = columns_of(args.r_bar, j);
        own.x.put(r_bar);
      }
      own.y[0].put(r);
      r.each([&](int i, int c) { row_max[i] = fmax(row_max[i], magnitude(r.at[i][c])); });
      sync_block();  // publishes the chunks
      if (args.r_bar) add_product<false, true>(sum, own.x, own.y[0], covered(args.n - j, B));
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
      R column_max = 0, trailing_max = 0;
#pragma unroll 8
      for (int i = 0; i < B; ++i) {
        column_max = fmax(column_max, magnitude(own.y[0].at[i][j]));
        trailing_max = fmax(trailing_max, i >= j ? own.row_max[i] : R(0));
      }
      own.inverse[j] = masked_inverse(
          args.q.matrix(b), own.y[0].at[j][j], j, column_max, trailing_max, args.tolerances,
          [&](int i) { return own.row_max[i]; }, [&](int i) { return own.y[0].at[i][j]; });
    }
  }

  // What multiplies Q in the first chunk of columns, less Rbar.
  DEVICE Matrix coefficients(const Shared& shared) const {
    const int k = lesser<Index>(p, args.n);
    Matrix g = gram(shared), s(member);
    s.each([&](int i, int c) { s.at[i][c] = -g.at[i][c]; });
    add_r_term(s);
    own.x.put(s);
    sync_block();  // publishes M and the rows' maxima
    s.each([&](int i, int c) {
      s.at[i][c] = skew_part(s.row(i), s.column(c), s.at[i][c], own.x.at[s.column(c)][s.row(i)]);
      if constexpr (Tall) s.at[i][c] = s.at[i][c] - g.at[i][c];
    });
    invert_pivots(k);
    sync_block();  // publishes the inverted pivots, and frees M
    substitute(s, own.y[0], own.inverse, k);
    return s;
  }

  DEVICE void stage_coefficients(Matrix& s, Index j) const {
    if (args.r_bar) {
      Matrix r_bar = columns_of(args.r_bar, j);
      s.each([&](int i, int c) { s.at[i][c] = s.at[i][c] + r_bar.at[i][c]; });
    }
    own.x.put_transposed(s);
  }

  DEVICE void finish_tall(Matrix& s) const {
    stage_coefficients(s, 0);
    for (Index offset = 0; offset < args.m; offset += row_step()) {
      const Index i = first_row + offset;
      Matrix q = rows_of(args.q, i), sum = chunk(args.q_bar, i, 0, args.q_bar ? m : 0, p);
      own.y[1].put(q);
      if (args.q_bar) substitute(sum, own.y[0], own.inverse, p);
      sync_block();  // publishes Q's chunk and the coefficients
      add_product<false, false>(sum, own.y[1], own.x, p);
      sum.store(row_major(args.x_bar.matrix(b)).from(i, 0), covered(m - i, B), p);
      sync_block();  // frees Q's chunk
    }
  }

  DEVICE void finish_square(Matrix& s) const {
    Matrix q = rows_of(args.q, 0);
    sync_block();  // frees R
    own.y[0].put(q);
    for (Index j = 0; j < args.n; j += B) {
      stage_coefficients(s, j);
      sync_block();  // publishes Q and the coefficients
      s.clear();
      add_product<false, false>(s, own.y[0], own.x, p);
      s.store(row_major(args.x_bar.matrix(b)).from(0, j), m, covered(args.n - j, B));
      s.clear();
      sync_block();  // frees the coefficients
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int team = thread_index() / team_size;
    const unsigned pieces = Tall ? args.pieces : 1;
    const Index b = Index(block_index() / pieces) * (teams / Share) + team / Share;
    const Pullback self{args,
                        shared.team[team],
                        thread_index() % team_size,
                        b,
                        (Index(block_index() % pieces) * Share + team % Share) * B,
                        b < args.count ? args.m : 0,
                        int(args.p)};
    Matrix s = self.coefficients(shared);
    if constexpr (Tall) {
      self.finish_tall(s);
    } else {
      self.finish_square(s);
    }
  }
};
