// Applies a panel's exchanges of rows to the columns beside it, and finishes U's rows to its right.
// A thread takes one column.
//
// In    moves        (3, k), as panel.cuh gives them
//       l            (k, k), optional: the top of the panel
// Out   left, right  (m, .), from the panel's first row on: exchanged in place. Given l, the first
// k
//                    rows of `right` are then multiplied by the inverse of its unit lower triangle
// Needs k <= K
#pragma once
#include "stage.cuh"

template <typename T, int K, int Threads, int MinBlocks>
struct Exchange {
  static constexpr int threads = Threads, min_blocks = MinBlocks, width = pack_width<T>;
  static constexpr int chunk = K / 4;  // rows are skipped in these, and displaced in twice as many

  struct Args {
    View<T> left, right, l;
    View<int> moves;
    Index k, left_columns, right_columns, left_tiles, tiles;
  };
  struct Shared {
    Stage<T, K + 1, K> l;        // transposed. Reads run past the end of a row, to no effect
    Index source[K], target[K];  // offsets of rows; -1 where nothing is to be moved
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const unsigned b = block_index() / unsigned(args.tiles);
    const Index tile = block_index() - b * args.tiles;
    const bool on_left = tile < args.left_tiles, solves = args.l && !on_left;
    const int k = args.k;
    const View<T> a = (on_left ? args.left : args.right).matrix(b);
    if (solves) {
      const Mover<T, K, K, 1, Threads> mover{1, k, k};
      mover.fetch(args.l.matrix(b).transposed(), [&](int) -> auto& { return shared.l; });
    }
    for (int i = thread_index(); i < K; i += Threads) {
      const int source = i < k ? args.moves.matrix(b).at(0, i) : -1;
      const int target = i < k ? args.moves.matrix(b).at(1, i) : -1;
      shared.source[i] = source < 0 ? -1 : source * a.row;
      shared.target[i] = target < k ? -1 : target * a.row;
    }
    sync_block();  // publishes the moves

    const Index j = (on_left ? tile : tile - args.left_tiles) * Threads + thread_index();
    const bool inside = j < (on_left ? args.left_columns : args.right_columns);
    T* const column = &a.at(0, j);
    T x[K];
#pragma unroll
    for (int i = 0; i < K; ++i) read_if(inside && i < k, column + shared.source[i], x[i]);
#pragma unroll 1
    for (int first = 0; first < k; first += 2 * chunk) {
      T displaced[2 * chunk];
      const Index* target = shared.target + first;
#pragma unroll
      for (int i = 0; i < 2 * chunk; ++i) {
        read_if(inside && target[i] >= 0, column + (first + i) * a.row, displaced[i]);
      }
#pragma unroll
      for (int i = 0; i < 2 * chunk; ++i) {
        write_if(inside && target[i] >= 0, column + target[i], displaced[i]);
      }
    }
    if (solves) {
      await_copies<0>();
      sync_block();  // publishes L
      substitute(x, shared, k,
                 [&](int i, T u) { write_if(inside && i < k, column + i * a.row, u); });
    } else {
#pragma unroll
      for (int i = 0; i < K; ++i) write_if(inside && i < k, column + i * a.row, x[i]);
    }
  }

  // Calls finish(i, entry) for each entry of L^-1 x. They are shifted out a pack at a time.
  template <typename F>
  MEMBER void substitute(T (&x)[K], Shared& shared, int k, F&& finish) {
#pragma unroll 1
    for (int first = 0; first < k; first += width) {
      T known[width];
#pragma unroll
      for (int s = 0; s < width; ++s) {
        finish(first + s, x[s]);
        known[s] = -x[s];
        const FullPack<T> l = shared.l.pack(first + s, first);
#pragma unroll
        for (int e = s + 1; e < width; ++e) x[e] = multiply_add(known[s], l.at[e], x[e]);
      }
#pragma unroll
      for (int c = width; c < K; c += width) {
        if (c % chunk == 0 && first + c >= k) break;
#pragma unroll
        for (int s = 0; s < width; ++s) {
          const FullPack<T> l = *reinterpret_cast<FullPack<T>*>(shared.l.at[first + s] + first + c);
          const int shift = s == width - 1 ? width : 0;
#pragma unroll
          for (int e = 0; e < width; ++e) {
            x[c + e - shift] = multiply_add(known[s], l.at[e], x[c + e]);
          }
        }
      }
    }
  }
};
