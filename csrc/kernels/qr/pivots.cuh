// The dead-pivot mask of the derivative. docs/derivatives.md states the tests, and their reasons.
#pragma once
#include "../common/view.cuh"

struct Tolerances {
  double rtol, cutoff;
};

// 1 / conj(R_jj), or zero for a dead pivot. In a substitution that zero has the same effect as
// giving the pivot the identity's row and column, and a zero right-hand side.
//
// `column` and `trailing` are the largest magnitudes in R[:, j] and R[j:, j:]. The rest is read
// only where it can decide: row_max(i) gives that of row i of R, and above(i) gives R_ij.
template <typename T, typename RowMax, typename Above>
DEVICE T masked_inverse(const View<T>& q, T pivot, int j, Real<T> column, Real<T> trailing,
                        Tolerances tolerances, RowMax&& row_max, Above&& above) {
  using R = Real<T>;
  const R size = magnitude(pivot), rtol = tolerances.rtol;
  const R smallest = power_of_two<R>(1 - Format<R>::bias);
  const R root_eps = sizeof(R) == 4 ? R(0x1.6a09e6p-12) : R(0x1p-26);
  R limit = rtol > 0 ? smallest : R(0);
  if (size <= rtol * column) {
    limit = fmax(rtol * trailing, smallest * R(1 << 20) * (1 + column));
    if (size > limit && size <= rtol * root_eps * column) {
      int l = 0;
#pragma unroll 1
      while (l < j && magnitude(above(l)) != column) ++l;
      R share = 1;  // of Q's column l, in the rows from j on
#pragma unroll 1
      for (int i = 0; i < j; ++i) share -= real(q.at(i, l) * conj(q.at(i, l)));
      if (share > root_eps) limit = size;
    }
  }
  if (tolerances.cutoff > 0) {
#pragma unroll 1
    for (int i = 0; i < j; ++i) trailing = fmax(trailing, row_max(i));
    limit = fmax(limit, R(tolerances.cutoff) * trailing);
  }
  return size <= limit ? T(0) : reciprocal(conj(pivot));
}

// The largest magnitudes in an upper triangular matrix. A block takes 8 rows and 8 columns.
//
// In    r       (k, n), k <= n
// Out   maxima  (2, k): of each row, then of each of the first k columns
template <typename T>
struct Maxima {
  using R = Real<T>;
  static constexpr int threads = 256, min_blocks = 1, band = 8;
  struct Args {
    View<T> r, maxima;
    Index bands, k, n;
  };
  struct Shared {
    R columns[band][band];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const Index b = block_index() / unsigned(args.bands);
    const Index first = block_index() % unsigned(args.bands) * band;
    const View<T> r = args.r.matrix(b), maxima = args.maxima.matrix(b);
    const int warp = thread_index() / 32, lane = thread_index() % 32;
    const Index i = first + warp, j = first + lane % band;
    R in_row = 0, in_column = 0;
    if (i < args.k) {
#pragma unroll 4
      for (Index c = i + lane; c < args.n; c += 32) in_row = fmax(in_row, magnitude(r.at(i, c)));
    }
    if (j < args.k) {
#pragma unroll 4
      for (Index l = thread_index() / band; l <= j; l += threads / band) {
        in_column = fmax(in_column, magnitude(r.at(l, j)));
      }
    }
    for (int mask = 1; mask < 32; mask *= 2) {
      in_row = fmax(in_row, shuffle_xor(in_row, mask));
      if (mask >= band) in_column = fmax(in_column, shuffle_xor(in_column, mask));
    }
    if (lane == 0 && i < args.k) maxima.at(0, i) = T(in_row);
    if (lane < band) shared.columns[warp][lane] = in_column;
    sync_block();  // publishes each warp's column maxima
    if (thread_index() < band && j < args.k) {
      for (int w = 1; w < band; ++w) in_column = fmax(in_column, shared.columns[w][lane]);
      maxima.at(1, j) = T(in_column);
    }
  }
};

// A rule for Map: the masked inverse of each pivot, as a (1, k) row.
template <typename T>
struct InversePivots {
  static constexpr int repeats = 1;
  View<T> q, r, maxima;
  Index k;
  Tolerances tolerances;

  DEVICE T operator()(Index b, Index, Index j, const T&) const {
    const View<T> mine = maxima.matrix(b);
    Real<T> trailing = 0;
#pragma unroll 16
    for (Index i = j; i < k; ++i) trailing = fmax(trailing, real(mine.at(0, i)));
    return masked_inverse(
        q.matrix(b), r.matrix(b).read(j, j), j, real(mine.at(1, j)), trailing, tolerances,
        [&](int i) { return real(mine.at(0, i)); }, [&](int i) { return r.matrix(b).at(i, j); });
  }
};

// Entry (i, j) of low(M^H - M), from M_ij and M_ji.
template <typename T>
DEVICE T skew_part(Index i, Index j, T entry, T mirrored) {
  return i < j ? T(0) : (conj(mirrored) - entry) * Real<T>(i == j ? 0.5 : 1);
}

// Entry (i, j) of low(C) - low(C)^H, from C_ij and C_ji.
template <typename T>
DEVICE T skew_from_lower(Index i, Index j, T entry, T mirrored) {
  return i < j ? -conj(mirrored) : from_parts<T>(i == j ? 0 : real(entry), imag(entry));
}
