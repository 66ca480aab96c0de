// Elementwise kernels: out(i, j) = rule(matrix, i, j, out(i, j)), and the rules that plans use.
// A block covers 2^shift columns, and each thread `repeats` rows of one of them.
#pragma once
#include "../qr/columns.cuh"
#include "../qr/pivots.cuh"

// Whether `rule` would change nothing of column j in the rows from `first` to `last`.
template <typename Rule, typename T>
DEVICE bool keeps(const Rule&, const View<T>& out, Index first, Index last, Index j) {
  return false;
}

template <typename T, typename Rule>
struct Map {
  static constexpr int threads = 256, min_blocks = 1;
  struct Args {
    View<T> out;
    Index m, n, shift, row_tiles, column_tiles;
    Rule rule;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const unsigned band = block_index() / unsigned(args.column_tiles);
    const Index b = band / unsigned(args.row_tiles);
    const int shift = args.shift, step = threads >> shift;
    const Index i = (band - b * args.row_tiles) * step * Rule::repeats + (thread_index() >> shift);
    const Index j = ((block_index() - band * args.column_tiles) << shift) +
                    (thread_index() & ((1 << shift) - 1));
    const Index last = i + (Rule::repeats - 1) * step;
    if (j >= args.n || keeps(args.rule, args.out, i, last, j)) return;
    const View<T> out = args.out.matrix(b);
    if (last < args.m) {
      apply<Rule::repeats>(args.rule, out, b, i, step, j);
    } else {
#pragma unroll 1
      for (Index row = i; row < args.m; row += step) apply<1>(args.rule, out, b, row, step, j);
    }
  }

  // All reads come before the first write, so that they are in flight together.
  template <int Count>
  MEMBER void apply(const Rule& rule, const View<T>& out, Index b, Index i, int step, Index j) {
    T values[Count];
#pragma unroll
    for (int r = 0; r < Count; ++r) values[r] = rule(b, i + r * step, j, out.at(i + r * step, j));
#pragma unroll
    for (int r = 0; r < Count; ++r) out.at(i + r * step, j) = values[r];
  }
};

// The sum of two matrices; an absent one is zero.
template <typename T>
struct Copy {
  static constexpr int repeats = 8;
  View<T> from, plus;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    const T x = from.matrix(b).read_where(bool(from), i, j);
    const T y = plus.matrix(b).read_where(bool(plus), i, j);
    return plus ? x + y : x;  // adding zero would lose the sign of -0
  }
};

// The sum of a matrix's pieces.
template <typename T>
struct SumPieces {
  static constexpr int repeats = 1, group = 16;
  View<T> from;
  Index pieces;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    T sum = T(0);
    for (Index first = 0; first < pieces; first += group) {
      T terms[group];
#pragma unroll
      for (int p = 0; p < group; ++p) {
        terms[p] = first + p < pieces ? from.matrix(b, first + p).at(i, j) : T(0);
      }
      sum = sum + fold<Add, group>(terms, 1);
    }
    return sum;
  }
};

// A multiple of a lower triangle, with zeros across from it. That is the upper one if `flipped`.
template <typename T>
struct Lower {
  static constexpr int repeats = 8;
  View<T> from;
  double scale;
  Index flipped;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    return from.matrix(b).read_where(flipped ? i <= j : i >= j, i, j) * Real<T>(scale);
  }
};

// Packed reflectors with their zeros and ones written out.
template <typename T>
struct UnitLower {
  static constexpr int repeats = 8;
  View<T> from;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    return i > j ? from.matrix(b).read(i, j) : T(i == j ? 1 : 0);
  }
};

// Blocked QR keeps the diagonal blocks of R, `width` (a power of two) wide, stacked in `blocks`.
template <typename T>
struct DiagonalBlocks {
  View<T> blocks;
  Index width, rows, positive;
  DEVICE T entry(Index b, Index i, Index j) const {
    return blocks.matrix(b).at(i, j & (width - 1));
  }
  // What makes row i's pivot non-negative, if that is asked for.
  DEVICE Real<T> sign(Index b, Index i) const {
    return positive && i < rows && real(entry(b, i, i)) < 0 ? -1 : 1;
  }
};

// The identity, with those signs: the start of Q.
template <typename T>
struct Signs {
  static constexpr int repeats = 8;
  DiagonalBlocks<T> diagonal;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    return T(i == j ? diagonal.sign(b, i) : 0);
  }
};

// R, from the work matrix of blocked QR and its diagonal blocks. Below the diagonal stand zeros,
// or the reflectors if `packed`. The corner past the last block is finished already, and is kept.
template <typename T>
struct Assemble {
  static constexpr int repeats = 8;
  View<T> work;
  DiagonalBlocks<T> diagonal;
  Index packed;
  DEVICE T operator()(Index b, Index i, Index j, const T& kept) const {
    if (i > j) return packed ? kept : T(0);
    if (i >= diagonal.rows) return kept;
    const bool in_block = (i ^ j) < diagonal.width && j < diagonal.rows;
    return (in_block ? diagonal.entry(b, i, j) : work.matrix(b).at(i, j)) * diagonal.sign(b, i);
  }
};
template <typename T>
DEVICE bool keeps(const Assemble<T>& rule, const View<T>& out, Index first, Index last, Index j) {
  const bool in_place = out.data == rule.work.data && !rule.diagonal.positive;
  return first > j ? rule.packed : in_place && last < (j & -rule.diagonal.width);
}

// low(M^H - M), added to what is there if `accumulate`.
template <typename T>
struct Skew {
  static constexpr int repeats = 8;
  View<T> from;
  Index accumulate;
  DEVICE T operator()(Index b, Index i, Index j, const T& kept) const {
    const View<T> m = from.matrix(b);
    const T x = skew_part(i, j, m.read_where(i >= j, i, j), m.read_where(i >= j, j, i));
    return accumulate ? kept + x : x;
  }
};

// low(C) - low(C)^H for a C whose columns from k on are zero, less C itself if `relative`.
template <typename T>
struct SkewFromLower {
  static constexpr int repeats = 8;
  View<T> from;
  Index k, relative;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    const View<T> c = from.matrix(b);
    const T entry = c.read_where(j < k, i, j);
    const T w = skew_from_lower(i, j, entry, c.read_where(i < j && i < k, j, i));
    return relative ? w - entry : w;
  }
};

// One row that holds a whole tensor, in row-major order. It serves batch axes that do not merge.
template <typename T>
struct Gather {
  static constexpr int repeats = 1, most_axes = 48;
  View<T> from;
  Index axes;
  struct Axis {
    Index size, stride;
  } axis[most_axes];  // innermost first
  DEVICE T operator()(Index, Index, Index j, const T&) const {
    Index offset = 0;
    for (int a = 0; a < axes; ++a) {
      offset += j % axis[a].size * axis[a].stride;
      j /= axis[a].size;
    }
    return from.read(0, offset);
  }
};
