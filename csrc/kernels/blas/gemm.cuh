// D = C + sign A B on the tensor cores, at full accuracy. A block makes one BM x BN tile of D.
//
// In    a  (m, k), b  (k, n), c  (m, n), optional. Any strides, and each may be conjugated
// Out   d  (m, n); may alias c, and may alias a if n <= BN
// Pieces split either m (independent products) or k (partial sums, one d each).
// If `lower_b`, B is taken to be zero above its diagonal, and whole tiles there are skipped.
// DepthA and DepthB say whether k is the operand's fastest axis; a wrong guess only costs time.
#pragma once
#include "../common/tile.cuh"
#include "fragments.cuh"

// A Size x Depth slab of one operand in shared memory. It keeps the operand's own order, with rows
// padded so that the lanes which read a fragment together meet different banks.
template <typename T, int Size, int Depth, bool DepthFastest, int Threads>
struct alignas(16) Slab {
  static constexpr int width = 16 / sizeof(T);
  static constexpr int outer = DepthFastest ? Size : Depth, inner = DepthFastest ? Depth : Size;
  T data[outer][inner + (DepthFastest ? 4 : 2 * width)];

  DEVICE T at(int i, int k) const { return DepthFastest ? data[i][k] : data[k][i]; }

  // Walks along the depth of `size` rows of an operand, and copies it slab by slab.
  class Reader {
   public:
    DEVICE Reader(const View<T>& from, int size) : size_(size) {
      const View<T> source = DepthFastest ? from : from.transposed();
      aligned_ = source.col == 1 && source.row % width == 0 && Index(source.data) % 16 == 0;
      i_ = aligned_ ? thread_index() / (inner / width) : thread_index() / inner;
      j_ = aligned_ ? thread_index() % (inner / width) * width : thread_index() % inner;
      next_ = reinterpret_cast<const char*>(&source.at(i_, j_));
      down_ = source.row * Index(sizeof(T) * Threads / inner) * (aligned_ ? width : 1);
      onward_ = from.col * Index(Depth * sizeof(T));
    }

    // Starts to copy the next `depth` columns, padded with zeros.
    DEVICE void fetch(Slab& to, int depth) {
      const int rows = DepthFastest ? size_ : depth, columns = DepthFastest ? depth : size_;
      if (!aligned_) {
        copy<1>(to, rows - i_, columns - j_);
      } else if (rows == outer && columns == inner) {
        copy<width>(to, outer, inner);  // constants, which remove the guards
      } else {
        copy<width>(to, rows - i_, columns - j_);
      }
      next_ += onward_;
    }

   private:
    template <int Width>
    DEVICE void copy(Slab& to, int rows, int columns) const {
      constexpr int down = Threads * Width / inner;
      static_assert(Threads * Width % inner == 0 && outer % down == 0,
                    "threads must tile the slab evenly");
      const int bytes = greater(0, lesser(columns, Width)) * sizeof(T);
      const char* from = next_;
#pragma unroll
      for (int i = 0; i < outer; i += down, from += down_) {
        copy_async<Width * sizeof(T)>(&to.data[i_ + i][j_], from, i < rows ? bytes : 0);
      }
    }

    const char* next_;
    Index down_, onward_;
    int size_, i_, j_;
    bool aligned_;
  };
};

template <typename T, int BM, int BN, int BK, int WM, int WN, int Stages, int MinBlocks,
          bool DepthA, bool DepthB>
struct Gemm {
  static constexpr int threads = BM / WM * (BN / WN) * 32, min_blocks = MinBlocks;
  static constexpr int FM = WM / 16, FN = WN / 8;  // fragments of a warp
  using SlabA = Slab<T, BM, BK, DepthA, threads>;
  using SlabB = Slab<T, BN, BK, DepthB, threads>;
  using Results = T[2 * FM][FN][2];  // a lane's rows, and its pairs of adjacent columns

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

  // Calls one(x, address, inside) for each of this lane's results, or two(x, y, address, inside)
  // where a pair can move as one. `inside` says that it is in the leading m x n.
  template <typename One, typename Two>
  MEMBER void each_address(Results& results, const View<T>& view, Lane lane, int m, int n,
                           One&& one, Two&& two) {
    const auto each_pair = [&](Index across, auto&& f) {
      char* address = reinterpret_cast<char*>(&view.at(lane.row, lane.column + 2 * lane.t));
#pragma unroll
      for (int i = 0; i < 2 * FM; ++i, address += view.row * Index(8 * sizeof(T))) {
        const int width = lane.row + 8 * i < m ? n - lane.column - 2 * lane.t : 0;
#pragma unroll
        for (int j = 0; j < FN; ++j) f(results[i][j], address + 8 * j * across, width - 8 * j);
      }
    };
    if constexpr (!is_complex<T>) {
      if (view.col == 1 && (view.row | n) % 2 == 0 && Index(view.data) % (2 * sizeof(T)) == 0) {
        return each_pair(sizeof(T), [&](T(&x)[2], char* address, int width) {
          two(x[0], x[1], address, width > 0);
        });
      }
    }
    const Index across = view.col * Index(sizeof(T));
    each_pair(across, [&](T(&x)[2], char* address, int width) {
      one(x[0], address, width > 0), one(x[1], address + across, width > 1);
    });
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
    typename SlabA::Reader reader_a(a, m);
    typename SlabB::Reader reader_b(b, n);

    const auto fetch = [&](int stage, Index k) {
      if (k < depth) {
        const int columns = lesser<Index>(depth - k, BK);
        reader_a.fetch(shared.a[stage], columns), reader_b.fetch(shared.b[stage], columns);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) fetch(stage, stage * BK);

    // C is added last, so that it is rounded once. Meanwhile it can come as far as the L2.
    const Lane lane;
    const View<T> c = args.c.matrix(matrix, piece).from(top, left);
    if (args.c) {
      constexpr int line = 128 / sizeof(T), lines = BN / line;
      for (int e = thread_index(); e < m * lines; e += threads) {
        if (e % lines * line < n) prefetch(&c.at(e / lines, e % lines * line));
      }
    }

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

    Results results = {};
    if (args.c) {
      each_address(
          results, c, lane, m, n,
          [](T& x, const char* from, bool inside) { read_if(inside, from, x); },
          [](auto& x, auto& y, const char* from, bool inside) { load_if(inside, from, x, y); });
    }
    const Real<T> sign = args.negate ? -1 : 1;
#pragma unroll
    for (int e = 0; e < 4 * FM * FN; ++e) {
      const int i = e / 2 / FN, j = e / 2 % FN;
      T& x = results[i][j][e % 2];
      x = (args.c.conjugated ? conj(x) : x) + sum[i / 2][j].get(i % 2 * 2 + e % 2) * sign;
    }
    each_address(
        results, args.d.matrix(matrix, piece).from(top, left), lane, m, n,
        [](T x, char* to, bool inside) { write_if(inside, to, x); },
        [](auto x, auto y, char* to, bool inside) { store_if(inside, to, x, y); });
  }
};
