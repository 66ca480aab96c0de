// The test of whether partial pivoting has failed: some column of U is far larger than A's.
#pragma once
#include "../common/tile.cuh"
#include "pivot.cuh"

// What has become of a matrix. Of the verdicts on its columns, the greatest holds.
enum Verdict { kSound, kGrown, kNotFinite };

// The largest part of any entry so far. NaN is larger than all.
template <typename T>
struct Peak {
  using R = Real<T>;
  typename Format<R>::Bits bits;

  DEVICE void include(T x) {
    bits = greater(bits, greater(to_bits(fabs(real(x))), to_bits(fabs(imag(x)))));
  }
  DEVICE R value() const { return from_bits(bits); }
};

// Hadamard's and Fourier's matrices grow n-fold under any pivoting.
template <typename T>
DEVICE Verdict judge(Peak<T> in_a, Peak<T> in_u, int n) {
  if (!is_finite(in_a.value())) return kNotFinite;
  const Real<T> limit = 2 * n + 8;
  return is_finite(in_u.value()) && in_u.value() <= limit * in_a.value() ? kSound : kGrown;
}

// Judges factors in global memory. A block takes 32 columns.
//
// In    a, lu     (n, n)
// Out   verdicts  (1, tiles)
//       columns   (n): the order of columns, which is the identity
template <typename T>
struct Growth {
  static constexpr int threads = 512, min_blocks = 1, warps = threads / 32, depth = 64 / sizeof(T);
  struct Args {
    View<T> a, lu;
    View<int> verdicts;
    Indices columns;
    Index n, tiles;
  };
  struct Shared {
    Peak<T> of[2][warps][32];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const unsigned b = block_index() / unsigned(args.tiles), tile = block_index() - b * args.tiles;
    const int lane = thread_index() % 32, warp = thread_index() / 32;
    const int n = args.n, j = 32 * tile + lane;
    const auto scan = [&](const View<T>& from, int rows) {
      Peak<T> peak{};
      for (int first = warp; first < rows; first += depth * warps) {
        T x[depth];
#pragma unroll
        for (int d = 0; d < depth; ++d) {
          x[d] = from.read_where(first + d * warps < rows, first + d * warps, j);
        }
#pragma unroll
        for (int d = 0; d < depth; ++d) peak.include(x[d]);
      }
      return peak;
    };
    shared.of[0][warp][lane] = scan(args.a.matrix(b), j < n ? n : 0);
    shared.of[1][warp][lane] = scan(args.lu.matrix(b), j < n ? j + 1 : 0);
    sync_block();  // publishes each warp's share of the columns
    if (warp > 0) return;
    Peak<T> in_a{}, in_u{};
    for (int w = 0; w < warps; ++w) {
      in_a.include(T(shared.of[0][w][lane].value()));
      in_u.include(T(shared.of[1][w][lane].value()));
    }
    const int verdict = greatest_in_warp(judge(in_a, in_u, n));
    if (lane == 0) args.verdicts.matrix(b).at(0, tile) = verdict;
    if (j < n) args.columns.write(b, j, j);
  }
};

// Fills packed factors (m, n) with NaN unless the last row of U is finite. Elimination carries
// every NaN and inf into that row. A block takes one matrix.
template <typename T>
struct Spoil {
  static constexpr int threads = 256, min_blocks = 1;
  struct Args {
    View<T> lu;
    Index m, n;
  };
  struct Shared {
    Bid<float> room[threads / 32];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const View<T> lu = args.lu.matrix(block_index());
    const Index last = lesser(args.m, args.n) - 1;
    unsigned spoilt = 0;
    for (Index j = last + thread_index(); j < args.n; j += threads) {
      spoilt |= !is_finite(lu.at(last, j));
    }
    if (Bid<float>{spoilt, 0}.best_in_block(shared.room).size == 0) return;
    for (Index i = thread_index() / 32; i < args.m; i += threads / 32) {
      for (Index j = thread_index() % 32; j < args.n; j += 32) lu.at(i, j) = not_a_number<T>();
    }
  }
};
