// The pushforward of QR in one kernel, where Q has at most B columns.
//
// In    q  (m, p); r  (p, n); dx  (m, n). Any strides
//       gram  (p, p), optional: Q^H dX, for a matrix so tall that several blocks share it
// Out   dq  (m, p), dr  (p, n); row-major
//
// With G = Q^H dX, C = [G[:, :k] R1^-1, 0] and W = low(C) - low(C)^H:
//   dR = G - W R
//   dQ = Q W, or for a tall Q, Q (W - C) + dX R^-1
#pragma once
#include "chunks.cuh"

template <typename T, int B, int TR, int TC, int Threads, int MinBlocks, int Share, bool Tall>
struct Pushforward {
  static constexpr int threads = Threads, min_blocks = MinBlocks;
  using Args = RuleArgs<T, PushforwardViews<T>>;
  using Team = Chunks<T, B, TR, TC, Threads, Share, Tall, Args>;
  using Matrix = typename Team::Matrix;
  using Shared = typename Team::Shared;

  // Writes the chunk of dR from column j on, given that of G. Leaves -W in x.
  MEMBER void finish_r(const Team& team, Matrix& g, Matrix& minus_w, Index j, int k) {
    const Args& args = team.args;
    Matrix r = team.chunk(args.r, 0, j, team.m ? k : 0, args.n);
    team.own.x.put(minus_w);
    team.own.y[Tall].put_transposed(r);
    sync_block();  // publishes W and R's chunk
    add_product<false, false>(g, team.own.x, team.own.y[Tall], k);
    const int rows = team.m && team.first_row == 0 ? team.p : 0;
    g.store(row_major(args.others.dr.matrix(team.b)).from(0, j), rows, covered(args.n - j, B));
    sync_block();  // frees them
  }

  MEMBER void finish_tall(const Team& team, Matrix& s) {
    const Args& args = team.args;
    team.own.x.put_transposed(s);
    for (Index offset = 0; offset < args.m; offset += team.row_step()) {
      const Index i = team.first_row + offset;
      Matrix q = team.rows_of(args.q, i), sum = team.rows_of(args.others.dx, i);
      team.own.y[1].put(q);
      substitute_forward(sum, team.own.y[0], team.own.inverse, team.p);
      sync_block();  // publishes Q's chunk and W - C
      add_product<false, false>(sum, team.own.y[1], team.own.x, team.p);
      sum.store(row_major(args.others.dq.matrix(team.b)).from(i, 0), covered(team.m - i, B),
                team.p);
      sync_block();  // frees Q's chunk
    }
  }

  MEMBER void finish_square(const Team& team) {
    Matrix q = team.rows_of(team.args.q, 0);
    team.own.y[0].put(q);
    sync_block();  // publishes Q
    q.clear();
    add_product<false, true>(q, team.own.y[0], team.own.x, team.p);  // W = -W^H
    q.store(row_major(team.args.others.dq.matrix(team.b)), team.m, team.p);
  }

  // Turns G into C, which it leaves in x too.
  MEMBER void divide(const Team& team, Matrix& g, int k) {
    team.scan_r(g, {});
    sync_block();  // publishes the rows' maxima
    team.invert_pivots(k);
    sync_block();  // publishes the inverted pivots
    substitute_forward(g, team.own.y[0], team.own.inverse, k);
    team.own.x.put(g);
    sync_block();  // publishes C
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Team team = Team::of_this_thread(args, shared);
    const int k = lesser(args.p, args.n);
    Matrix minus_w(team.member);
#pragma unroll 1
    for (Index j = 0; j < (Tall ? 1 : args.n); j += B) {
      Matrix g = team.overlap(shared, args.others.dx, j, args.n), s = g;
      if (j == 0) {
        divide(team, s, k);
        s.each([&](int i, int c) {
          const T mirrored = team.own.x.at[s.column(c)][s.row(i)];
          const T w = skew_from_lower(s.row(i), s.column(c), s.at[i][c], mirrored);
          minus_w.at[i][c] = -w, s.at[i][c] = w - s.at[i][c];
        });
        sync_block();  // frees C
      }
      finish_r(team, g, minus_w, j, k);
      if constexpr (Tall) finish_tall(team, s);
    }
    if constexpr (!Tall) finish_square(team);
  }
};
