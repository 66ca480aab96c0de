// LU of a panel of any height, in place, by one launch for each column and one before them.
//
// Launch j takes the best of the offers that the launch before left, exchanges that row with row j,
// eliminates column j, and leaves each block's offer for column j + 1. The offers carry their rows,
// and one more carries row j + 1, so no block reads what another writes in the same launch.
//
// In, out  a       (m, n), n <= N and n <= m
//          order   (m), started by launch -1 if `fresh`
//          moves   (3, n), as panel.cuh gives them
// Scratch  offers  (2 (parts + 1), N) and places (2, parts), in two sets that take turns
#pragma once
#include "../common/tile.cuh"
#include "pivot.cuh"

template <typename T, int N>
struct TallStep {
  static constexpr int threads = 256, min_blocks = 1, warps = threads / 32, groups = threads / N;
  static constexpr int depth = 8;  // rows that a group of N lanes has in flight

  struct Args {
    View<T> a, offers;
    Indices order;
    View<int> places, moves;
    Index m, n, j, parts, height, fresh;  // a block has `height` rows
  };
  struct Shared {
    Bid<T> bids[2][warps];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const unsigned b = block_index() / unsigned(args.parts);
    const int parts = args.parts, part = block_index() - b * parts, n = args.n, j = args.j;
    const int c = thread_index() % N, group = thread_index() / N;
    const Index top = part * args.height, end = lesser(top + args.height, args.m);
    const View<T> a = args.a.matrix(b), offers = args.offers.matrix(b);
    const View<T> before = offers.from((j & 1) * (parts + 1), 0);
    const View<T> after = offers.from((~j & 1) * (parts + 1), 0);
    const View<int> places = args.places.matrix(b);

    Index chosen = -1;
    T u = T(0), displaced = T(0);
    if (j >= 0) {
      Bid<T> bid{0, 0};
      for (int p = thread_index(); p < parts; p += threads) {
        const int place = places.at(j & 1, p);
        if (place >= 0) bid.raise({Bid<T>::size_of(before.at(p, j)), ~unsigned(place)});
      }
      chosen = ~bid.best_in_block(shared.bids[0]).rank;
      u = before.read_where(c < n, chosen / args.height, c);
      displaced = before.read_where(c < n, parts, c);
    } else if (args.fresh) {
      for (Index i = top + thread_index(); i < end; i += threads) args.order.write(b, i, i);
    }
    if (part == 0 && thread_index() < 32) record(args, b, chosen);

    const T pivot = shuffle(u, j, N);
    const Divisor<T> divisor(pivot);
    Bid<T> bid{0, 0};
    for (Index first = top; first < end; first += depth * groups) {
      T x[depth];
#pragma unroll
      for (int d = 0; d < depth; ++d) {
        const Index i = first + d * groups + group;
        x[d] = a.read_where(i < end && i > j && c >= j && c < n, i, c);
      }
#pragma unroll
      for (int d = 0; d < depth; ++d) {
        const Index i = first + d * groups + group;
        T y = i == chosen ? displaced : x[d];
        const T l = divisor.divide(shuffle(y, j, N));
        if (!is_zero(pivot) && c >= j) y = c == j ? l : multiply_add(-l, u, y);
        const bool changed = i == j || i == chosen || (j >= 0 && i > j && c >= j);
        write_if(changed && i < end && c < n, &a.at(i, c), i == j ? u : y);
        if (i < end && i > j && c == j + 1) bid.raise({Bid<T>::size_of(y), ~unsigned(i)});
      }
    }
    if (j + 1 == n) return;
    const int place = ~bid.best_in_block(shared.bids[1]).rank;  // also publishes this block's rows
    if (thread_index() == 0) places.at(~j & 1, part) = place;
    if (group == 0 && c < n && place >= 0) after.at(part, c) = a.at(place, c);
    if (group == 1 && c < n && top <= j + 1 && j + 1 < end) after.at(parts, c) = a.at(j + 1, c);
  }

  // One warp notes the exchange of rows j and `chosen`. Lane i follows the panel's row i.
  MEMBER void record(const Args& args, Index b, int chosen) {
    const int i = thread_index(), j = args.j;
    const View<int> moves = args.moves.matrix(b);
    if (j < 0) {
      if (i < args.n) moves.at(1, i) = i;
      return;
    }
    const int place = i < args.n ? moves.at(1, i) : -1;
    const int follower = greatest_in_warp(place == chosen ? i + 1 : 0);
    if (place == chosen || place == j) moves.at(1, i) = place == j ? chosen : j;
    if (i > 0) return;
    moves.at(0, j) = follower ? follower - 1 : chosen;
    moves.at(2, j) = chosen != j;
    const Index origin = args.order.read(b, chosen);
    args.order.write(b, chosen, args.order.read(b, j));
    args.order.write(b, j, origin);
  }
};
