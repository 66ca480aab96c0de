// The rules of pullback.cuh and pushforward.cuh, with their arguments, for float32 matrices of at
// most B rows and columns.
#pragma once
#include "stage.cuh"

template <typename Room>
struct Rooms {
  Room of[Room::teams];
};

template <int B, int WM, int WN, int TC, int MinBlocks, bool Tall>
struct StagedPullback {
  using Room = Stage<B, WM, WN, TC>;
  using Matrix = typename Room::Matrix;
  static constexpr int threads = Room::threads, min_blocks = MinBlocks;
  using Args = RuleArgs<float, PullbackViews<float>>;
  using Shared = Rooms<Room>;

  MEMBER void run(const Args& args, Shared& shared) {
    Room& stage = shared.of[Room::team()];
    const Index b = Room::matrix(args.count);
    const auto& others = args.others;
    const int m = args.m, p = args.p, n = args.n, k = lesser(p, n);
    stage.q.fetch(args.q.matrix(b), m, p);
    stage.r.fetch(args.r.matrix(b), p, n);
    stage.x.fetch((others.q_bar ? others.q_bar : args.q).matrix(b), others.q_bar ? m : 0, p);
    stage.y.fetch((others.r_bar ? others.r_bar : args.r).matrix(b), others.r_bar ? p : 0, n);
    stage.await_operands();

    stage.find_maxima();
    auto g = Room::template product<true>(stage.q, stage.x, others.q_bar ? m : 0);
    const int zeros = typename Room::Lane().column;  // in each of this warp's rows of R
    auto sums = Room::template product<false>(stage.y, stage.r, others.r_bar ? n : 0, zeros);
    Room::each_sum([&](int i, int j, int e, int, int) { sums.at(i, j, e) -= g.at(i, j, e); });
    Matrix q_bar = stage.x.get(), r_bar = stage.y.get();
    sync_block();  // publishes the rows' maxima, and frees the cotangents
    Room::put(stage.x, sums);
    if constexpr (Tall) Room::put(stage.y, g);
    stage.invert_pivots(args.q.matrix(b), k, args.tolerances);
    sync_block();  // publishes M, G and the inverted pivots

    Matrix s = stage.x.get();
    s.each([&](int i, int c) {
      const int row = s.row(i), column = s.column(c);
      s.at[i][c] = skew_part(row, column, s.at[i][c], stage.x.at[column][row]);
      if constexpr (Tall) s.at[i][c] -= stage.y.at[row][column];
    });
    substitute<!Tall>(s, stage.r, stage.inverse, k);
    if constexpr (Tall) {
      if (others.q_bar) substitute(q_bar, stage.r, stage.inverse, k);
      stage.y.put(q_bar);
    } else {
      r_bar = stage.y.get();  // which spares its registers until here
    }
    s.each([&](int i, int c) { s.at[i][c] += r_bar.at[i][c]; });
    sync_block();  // frees M
    stage.x.put_transposed(s);
    sync_block();  // publishes what multiplies Q, and Qbar R^-H

    sums = Room::template product<false>(stage.q, stage.x, p);
    if constexpr (Tall) Room::add(sums, stage.y);
    Room::store(sums, others.x_bar.matrix(b), m, n);
  }
};

template <int B, int WM, int WN, int TC, int MinBlocks, bool Tall>
struct StagedPushforward {
  using Room = Stage<B, WM, WN, TC>;
  using Matrix = typename Room::Matrix;
  static constexpr int threads = Room::threads, min_blocks = MinBlocks;
  using Args = RuleArgs<float, PushforwardViews<float>>;
  using Shared = Rooms<Room>;

  MEMBER void run(const Args& args, Shared& shared) {
    Room& stage = shared.of[Room::team()];
    const Index b = Room::matrix(args.count);
    const auto& others = args.others;
    const int m = args.m, p = args.p, n = args.n, k = lesser(p, n);
    stage.q.fetch(args.q.matrix(b), m, p);
    stage.r.fetch(args.r.matrix(b), k, n);
    stage.x.fetch(others.dx.matrix(b), m, n);
    stage.await_operands();

    stage.find_maxima();
    auto g = Room::template product<true>(stage.q, stage.x, m);
    Room::put(stage.y, g);
    sync_block();  // publishes G and the rows' maxima, and frees dX
    stage.invert_pivots(args.q.matrix(b), k, args.tolerances);
    sync_block();  // publishes the inverted pivots

    if constexpr (Tall) {
      Matrix dx = stage.x.get();
      substitute_forward(dx, stage.r, stage.inverse, k);
      stage.x.put(dx);
    }
    Matrix s = stage.y.get(), w(Room::member());
    substitute_forward(s, stage.r, stage.inverse, k);
    stage.y.put(s);
    sync_block();  // publishes C
    w.each([&](int i, int c) {
      const int row = w.row(i), column = w.column(c);
      w.at[i][c] = skew_from_lower(row, column, s.at[i][c], stage.y.at[column][row]);
      s.at[i][c] = Tall ? w.at[i][c] - s.at[i][c] : w.at[i][c];
    });
    sync_block();  // frees C
    stage.y.put(w);
    sync_block();  // publishes W

    auto sums = Room::template product<true>(stage.y, stage.r, k);  // W^T = -W
    Room::each_sum([&](int i, int j, int e, int, int) { sums.at(i, j, e) += g.at(i, j, e); });
    Room::store(sums, others.dr.matrix(b), p, n);
    sync_block();  // frees W
    stage.y.put_transposed(s);
    sync_block();  // publishes what multiplies Q
    sums = Room::template product<false>(stage.q, stage.y, p);
    if constexpr (Tall) Room::add(sums, stage.x);
    Room::store(sums, others.dq.matrix(b), m, p);
  }
};
