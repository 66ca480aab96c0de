// D = C + sign A B on the tensor cores, at full accuracy. A block makes one BM x BN tile of D.
//
// In    a  (m, k), b  (k, n), c  (m, n), optional. Any strides, and each may be conjugated
// Out   d  (m, n); may alias c, and may alias a if n <= BN
// Pieces split either m (independent products) or k (partial sums, one d each).
// If `lower_b`, B is taken to be zero above its diagonal, and whole tiles there are skipped.
// DepthA and DepthB say whether k is the operand's fastest axis; a wrong guess only costs time.
#pragma once
#include "fragments.cuh"
#include "tile.cuh"

// A Size x Depth slab of one operand in shared memory. It keeps the operand's own order, with rows
// padded so that the lanes which read a fragment together meet different banks.
template <typename T, int Size, int Depth, bool DepthFastest, int Threads>
struct alignas(16) Slab {
  static constexpr int width = 16 / sizeof(T);
  static constexpr int outer = DepthFastest ? Size : Depth, inner = DepthFastest ? Depth : Size;
  T data[outer][inner + (DepthFastest ? 4 : 2 * width)];

  DEVICE T at(int i, int k) const { return DepthFastest ? data[i][k] : data[k][i]; }

  // Starts to copy the leading size x depth of `from`, padded with zeros.
  DEVICE void fetch(const View<T>& from, int size, int depth, bool aligned) {
    const View<T> source = DepthFastest ? from : from.transposed();
    const int rows = DepthFastest ? size : depth, columns = DepthFastest ? depth : size;
    if (aligned) {
      copy<width>(row_major(source), rows, columns);
    } else {
      copy<1>(source, rows, columns);
    }
  }

  MEMBER bool is_aligned(const View<T>& from) {
    const View<T> source = DepthFastest ? from : from.transposed();
    return source.col == 1 && source.row % width == 0 && Index(source.data) % 16 == 0;
  }

 private:
  template <int Width>
  DEVICE void copy(const View<T>& source, int rows, int columns) {
    constexpr int across = inner / Width, down = Threads / across;
    static_assert(Threads % across == 0 && outer % down == 0, "threads must tile the slab evenly");
    const int i = thread_index() / across, j = thread_index() % across * Width;
    const int bytes = greater(0, lesser(columns - j, Width)) * sizeof(T);
    const T* from = &source.at(i, j);
#pragma unroll
    for (int offset = 0; offset < outer; offset += down, from += down * source.row) {
      const int valid = i + offset < rows ? bytes : 0;
      copy_async<Width * sizeof(T)>(&data[i + offset][j], valid ? from : source.data, valid);
    }
  }
};

template <typename T, int BM, int BN, int BK, int WM, int WN, int Stages, int MinBlocks,
          bool DepthA, bool DepthB>
struct Gemm {
  static constexpr int threads = BM / WM * (BN / WN) * 32, min_blocks = MinBlocks;
  static constexpr int FM = WM / 16, FN = WN / 8;  // fragments of a warp
  using SlabA = Slab<T, BM, BK, DepthA, threads>;
  using SlabB = Slab<T, BN, BK, DepthB, threads>;
  using Pair = Pack<T, 2>;

  struct Args {
    View<T> a, b, c, d;
    Extent m, k;
    Index n, row_tiles, column_tiles, pieces, negate, lower_b;
  };
  struct Shared {
    SlabA a[Stages];
    SlabB b[Stages];
  };

  // This lane's place in its block's tile.
  struct Lane {
    int g, t, row, column;
    DEVICE Lane()
        : g(thread_index() % 32 / 4),
          t(thread_index() % 4),
          row(thread_index() / 32 / (BN / WN) * WM + g),
          column(thread_index() / 32 % (BN / WN) * WN) {}
  };

  MEMBER void multiply(Accumulator<T> (&sum)[FM][FN], const SlabA& a, const SlabB& b, Lane lane,
                       bool conj_a, bool conj_b) {
#pragma unroll
    for (int k = 0; k < BK; k += 8) {
      Fragment<T, 2> right[FN];
#pragma unroll
      for (int j = 0; j < FN; ++j) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const T x = b.at(lane.column + 8 * j + lane.g, k + lane.t + 4 * e);
          right[j].set(e, conj_b ? conj(x) : x);
        }
      }
#pragma unroll
      for (int i = 0; i < FM; ++i) {
        Fragment<T, 4> left;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const T x = a.at(lane.row + 16 * i + e % 2 * 8, k + lane.t + e / 2 * 4);
          left.set(e, conj_a ? conj(x) : x);
        }
#pragma unroll
        for (int j = 0; j < FN; ++j) sum[i][j].add(left, right[j]);
      }
    }
  }

  // Calls f(i, j, half, row, column) for each of this lane's pairs of adjacent results.
  template <typename F>
  MEMBER void each_pair(Lane lane, F&& f) {
#pragma unroll
    for (int i = 0; i < 2 * FM; ++i) {
#pragma unroll
      for (int j = 0; j < FN; ++j) {
        f(i / 2, j, i % 2, lane.row + 8 * i, lane.column + 8 * j + 2 * lane.t);
      }
    }
  }
  MEMBER bool in_pairs(const View<T>& view, int columns) {
    return view.col == 1 && (view.row | columns) % 2 == 0 && Index(view.data) % alignof(Pair) == 0;
  }

  MEMBER void read_addend(Pair (&addend)[FM][FN][2], const View<T>& c, Lane lane, int m, int n) {
    if (in_pairs(c, n)) {
      each_pair(lane, [&](int i, int j, int half, int row, int column) {
        if (row >= m || column >= n) return;
        addend[i][j][half] = reinterpret_cast<const Pair&>(row_major(c).at(row, column));
      });
    } else {
      each_pair(lane, [&](int i, int j, int half, int row, int column) {
        if (row < m && column < n) addend[i][j][half].at[0] = c.at(row, column);
        if (row < m && column + 1 < n) addend[i][j][half].at[1] = c.at(row, column + 1);
      });
    }
  }

  MEMBER void write(Pair (&result)[FM][FN][2], const View<T>& d, Lane lane, int m, int n) {
    if (in_pairs(d, n)) {
      each_pair(lane, [&](int i, int j, int half, int row, int column) {
        if (row >= m || column >= n) return;
        reinterpret_cast<Pair&>(row_major(d).at(row, column)) = result[i][j][half];
      });
    } else {
      each_pair(lane, [&](int i, int j, int half, int row, int column) {
        if (row < m && column < n) d.at(row, column) = result[i][j][half].at[0];
        if (row < m && column + 1 < n) d.at(row, column + 1) = result[i][j][half].at[1];
      });
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const unsigned band = block_index() / unsigned(args.column_tiles);
    const unsigned problem = band / unsigned(args.row_tiles);
    const Index matrix = problem / unsigned(args.pieces), piece = problem - matrix * args.pieces;
    const Index top = (band - problem * args.row_tiles) * BM;
    const Index left = (block_index() - band * args.column_tiles) * BN;
    const int m = covered(args.m.of(piece) - top, BM), n = covered(args.n - left, BN);
    if (m == 0) return;
    const Index skipped = args.lower_b ? left : 0, depth = args.k.of(piece) - skipped;
    const View<T> a = args.a.matrix(matrix, piece).from(top, skipped);
    const View<T> b = args.b.matrix(matrix, piece).from(skipped, left).transposed();
    const bool aligned_a = SlabA::is_aligned(a), aligned_b = SlabB::is_aligned(b);

    const auto fetch = [&](int stage, Index k) {
      if (k < depth) {
        shared.a[stage].fetch(a.from(0, k), m, covered(depth - k, BK), aligned_a);
        shared.b[stage].fetch(b.from(0, k), n, covered(depth - k, BK), aligned_b);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) fetch(stage, stage * BK);

    // C is read now, to hide its latency, and added last, so that it is rounded once.
    const Lane lane;
    Pair result[FM][FN][2] = {};
    if (args.c) read_addend(result, args.c.matrix(matrix, piece).from(top, left), lane, m, n);

    Accumulator<T> sum[FM][FN];
    const bool idle = lane.row - lane.g >= m || lane.column >= n;
    int stage = 0;
    for (Index k = 0; k < depth; k += BK) {
      await_copies<Stages - 2>();
      sync_block();  // publishes this stage, and frees the one before it
      fetch(stage == 0 ? Stages - 1 : stage - 1, k + (Stages - 1) * BK);
      if (!idle) multiply(sum, shared.a[stage], shared.b[stage], lane, a.conjugated, b.conjugated);
      stage = stage == Stages - 1 ? 0 : stage + 1;
    }

    const Real<T> sign = args.negate ? -1 : 1;
    each_pair(lane, [&](int i, int j, int half, int, int) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        T& x = result[i][j][half].at[e];
        x = (args.c.conjugated ? conj(x) : x) + sum[i][j].get(2 * half + e) * sign;
      }
    });
    write(result, args.d.matrix(matrix, piece).from(top, left), lane, m, n);
  }
};
