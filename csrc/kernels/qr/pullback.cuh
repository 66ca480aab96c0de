// The pullback of QR in one kernel, where Q has at most B columns.
//
// In    q, q_bar  (m, p); r, r_bar  (p, n). Any strides; either cotangent may be absent
//       gram      (p, p), optional: Q^H Qbar, for a matrix so tall that several blocks share it
// Out   x_bar     (m, n), row-major
//
// With G = Q^H Qbar, M = Rbar R^H - G and N = low(M^H - M), the projector in the rule folds in:
//   square Q   Xbar = Q (Rbar + [N R1^-H, 0])
//   tall Q     Xbar = Q (Rbar + (N - G) R^-H) + Qbar R^-H
#pragma once
#include "chunks.cuh"

template <typename T, int B, int TR, int TC, int Threads, int MinBlocks, int Share, bool Tall>
struct Pullback {
  static constexpr int threads = Threads, min_blocks = MinBlocks;
  using Args = RuleArgs<T, PullbackViews<T>>;
  using Team = Chunks<T, B, TR, TC, Threads, Share, Tall, Args>;
  using Matrix = typename Team::Matrix;
  using Shared = typename Team::Shared;

  // What multiplies Q in the first chunk of columns, less Rbar.
  MEMBER Matrix coefficients(const Team& team, const Shared& shared) {
    const int k = lesser<Index>(team.p, team.args.n);
    Matrix g = team.overlap(shared, team.args.others.q_bar, 0, team.p), s(team.member);
    s.each([&](int i, int c) { s.at[i][c] = -g.at[i][c]; });
    team.scan_r(s, team.args.others.r_bar);
    team.own.x.put(s);
    sync_block();  // publishes M and the rows' maxima
    s.each([&](int i, int c) {
      s.at[i][c] =
          skew_part(s.row(i), s.column(c), s.at[i][c], team.own.x.at[s.column(c)][s.row(i)]);
      if constexpr (Tall) s.at[i][c] = s.at[i][c] - g.at[i][c];
    });
    team.invert_pivots(k);
    sync_block();  // publishes the inverted pivots, and frees M
    substitute<!Tall>(s, team.own.y[0], team.own.inverse, k);
    return s;
  }

  MEMBER void stage_coefficients(const Team& team, Matrix& s, Index j) {
    if (team.args.others.r_bar) {
      Matrix r_bar = team.columns_of(team.args.others.r_bar, j);
      s.each([&](int i, int c) { s.at[i][c] = s.at[i][c] + r_bar.at[i][c]; });
    }
    team.own.x.put_transposed(s);
  }

  MEMBER void finish_tall(const Team& team, Matrix& s) {
    stage_coefficients(team, s, 0);
    for (Index offset = 0; offset < team.args.m; offset += team.row_step()) {
      const Index i = team.first_row + offset;
      Matrix q = team.rows_of(team.args.q, i),
             sum = team.chunk(team.args.others.q_bar, i, 0, team.args.others.q_bar ? team.m : 0,
                              team.p);
      team.own.y[1].put(q);
      if (team.args.others.q_bar) substitute(sum, team.own.y[0], team.own.inverse, team.p);
      sync_block();  // publishes Q's chunk and the coefficients
      add_product<false, false>(sum, team.own.y[1], team.own.x, team.p);
      sum.store(row_major(team.args.others.x_bar.matrix(team.b)).from(i, 0), covered(team.m - i, B),
                team.p);
      sync_block();  // frees Q's chunk
    }
  }

  MEMBER void finish_square(const Team& team, Matrix& s) {
    Matrix q = team.rows_of(team.args.q, 0);
    sync_block();  // frees R
    team.own.y[0].put(q);
    for (Index j = 0; j < team.args.n; j += B) {
      stage_coefficients(team, s, j);
      sync_block();  // publishes Q and the coefficients
      s.clear();
      add_product<false, false>(s, team.own.y[0], team.own.x, team.p);
      s.store(row_major(team.args.others.x_bar.matrix(team.b)).from(0, j), team.m,
              covered(team.args.n - j, B));
      s.clear();
      sync_block();  // frees the coefficients
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Team team = Team::of_this_thread(args, shared);
    Matrix s = coefficients(team, shared);
    if constexpr (Tall) {
      finish_tall(team, s);
    } else {
      finish_square(team, s);
    }
  }
};
