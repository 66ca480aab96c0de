// The first and the last kernel of eigh, around the tridiagonal form.
#pragma once
#include "hermitian.cuh"

// The largest entry of a Hermitian matrix, in parts. One warp per part.
//
// In    x        (batch, n, n); its upper triangle is read
// Out   largest  (batch, parts); inf where an entry is not finite
template <typename T>
struct LargestEntry {
  using R = Real<T>;
  static constexpr int threads = 128, min_blocks = 1;
  struct Args {
    View<T> x;
    View<R> largest;
    Index batch, n, parts, by_rows;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const Index warp = Index(block_index()) * (threads / 32) + thread_index() / 32;
    const Index b = warp / args.parts;
    if (b >= args.batch) return;
    const int part = warp - b * args.parts, n = args.n, lane = thread_index() % 32;
    const View<T> x = args.x.matrix(b);
    R largest = 0;
    for (int line = part; line < n; line += args.parts) {
      const int end = args.by_rows ? n : line + 1;
      for (int first = (args.by_rows ? line : 0) + lane; first < end; first += 4 * 32) {
        T entries[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          entries[k] = read_hermitian(x, first + 32 * k < end, line, first + 32 * k);
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) largest = fmax(largest, size_or_infinity(entries[k]));
      }
    }
    largest = largest_in_warp(largest);
    if (lane == 0) args.largest.matrix(b).at(0, part) = largest;
  }
};

// Finds the anchors of 32 columns, with a block's warps taking the rows in turn.
template <typename T, int Warps>
struct Anchors {
  using R = Real<T>;
  R largest[Warps][32];
  int first[Warps][32];

  // The row of the anchor of this lane's `column`, which has `n` rows. The whole block calls it.
  DEVICE int find(const View<T>& column, int n) {
    const int warp = thread_index() / 32, lane = thread_index() % 32;
    R most = 0;
#pragma unroll 4
    for (int i = warp; i < n; i += Warps) most = fmax(most, square(column.at(i, 0)));
    largest[warp][lane] = most;
    sync_block();  // publishes each warp's largest
#pragma unroll
    for (int w = 0; w < Warps; ++w) most = fmax(most, largest[w][lane]);
    int row = greater(n - 1, 0);
#pragma unroll 4
    for (int i = warp; i < n; i += Warps) {
      if (square(column.at(i, 0)) >= anchor_share<R> * most) row = lesser(row, i);
    }
    first[warp][lane] = row;
    sync_block();  // publishes each warp's candidate
#pragma unroll
    for (int w = 0; w < Warps; ++w) row = lesser(row, first[w][lane]);
    return row;
  }
};

// Gives the values their scale and the vectors their phases, in place. One block per 32 columns.
//
// In    unit  (batch, 1); where it is NaN, so is every result
// Both  w     (batch, n), v (batch, n, n)
template <typename T>
struct Finish {
  using R = Real<T>;
  static constexpr int warps = 8, threads = 32 * warps, min_blocks = 1;
  struct Args {
    View<R> unit, w;
    View<T> v;
    Index n, bands;
  };
  using Shared = Anchors<T, warps>;

  MEMBER void run(const Args& args, Shared& anchors) {
    const unsigned b = block_index() / unsigned(args.bands);
    const int j = (block_index() - b * args.bands) * 32 + thread_index() % 32;
    const int n = j < args.n ? args.n : 0, warp = thread_index() / 32;
    const View<T> column = args.v.matrix(b).from(0, j);
    const R unit = args.unit.matrix(b).at(0, 0);
    const int anchor = anchors.find(column, n);
    const T phase = phase_against(n ? column.at(anchor, 0) : T(1)) * fma(unit, R(0), R(1));
    sync_block();  // every warp has read the anchor
    if (n && warp == 0) args.w.matrix(b).at(0, j) *= unit;
    for (int first = warp; first < n; first += 4 * warps) {
      T x[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        x[k] = column.read_where(first + k * warps < n, first + k * warps, 0) * phase;
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int i = first + k * warps;
        if (i < n) column.at(i, 0) = i == anchor ? T(real(x[k])) : x[k];
      }
    }
  }
};
