// Gaussian elimination and substitution, with one matrix in each lane.
#pragma once

#include "orders.h"

namespace {

// True division, so that a tiny pivot cannot overflow and equal real rows cancel exactly.
template <typename N>
class Divisor {
 public:
  explicit Divisor(N d) : value_(d) {
    if constexpr (N::parts == 1) return;
    scale_ = N::power_of_two(N::scaling_exponent(d.largest_part(), 0));
    value_ = (d * scale_).conj(), squared_ = value_.squared();
  }
  friend N operator/(N x, const Divisor& d) {
    if constexpr (N::parts == 1) return x / d.value_.re();
    return x * d.scale_ * d.value_ / d.squared_;
  }

 private:
  N value_;
  typename N::Reals scale_{}, squared_{};
};

template <typename N>
N one_if_zero(N x) {
  return choose(x.largest_part() <= 0, N::make(1), x);
}

template <typename N>
Matrix<N> block(const Matrix<N>& a, Index i, Index j, Index m, Index n) {
  return {a.data + i * a.down + j * a.across, m, n, a.down, a.across};
}

// The bits of the largest part of any entry. As integers, those of inf and NaN exceed all others.
template <typename N>
typename N::Bits largest_bits(const Matrix<N>& a) {
  typename N::Bits largest{};
  a.each([&](Index, Index, const N& x) {
    for (const auto& part : x.part) largest = larger(largest, N::bits(N::absolute(part)));
  });
  return largest;
}

template <typename N>
typename N::Mask is_not_finite(typename N::Bits largest) {
  const typename N::Bits infinity = N::bits(__builtin_inf());
  return is_index(N::make(N::Reals::from_bits(smaller(largest, infinity) - infinity)), 0);
}

template <typename N>
void spoil(const Matrix<N>& a, typename N::Mask lanes) {
  if (!any(lanes)) return;
  const N nan = N::make(__builtin_nan(""), __builtin_nan(""));
  a.each([&](Index, Index, N& x) { x = choose(lanes, nan, x); });
}

template <int Rows, typename N>
[[gnu::always_inline]] inline void subtract_rows(const Matrix<N>& y, const Matrix<N>& a,
                                                 const Matrix<N>& x, Index i) {
  N rest[Rows];
  const auto each = [&](auto f) {
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) f(rest[r], i + r);
  };
  each([&](N& z, Index row) { z = y(row, 0); });
  for (Index k = 0; k < a.columns; ++k) {
    each([&, factor = x(k, 0).in_registers()](N& z, Index row) { z = z - a(row, k) * factor; });
  }
  each([&](N& z, Index row) { y(row, 0) = z; });
}

// y -= A x, for columns y and x. The terms go one by one, in the order of elimination.
template <typename N>
[[gnu::always_inline]] inline void subtract(const Matrix<N> y, const Matrix<N> a,
                                            const Matrix<N> x) {
  if (a.columns == 0) return;
  Index i = 0;
  for (; i + 4 <= a.rows; i += 4) subtract_rows<4>(y, a, x, i);
  for (; i < a.rows; ++i) subtract_rows<1>(y, a, x, i);
}

// a[p][:, q] = L U, packed. The orders are columns, and `sign` is the product of their signs.
template <typename N>
struct Factors {
  using Reals = typename N::Reals;
  Matrix<N> lu, p, q;
  Reals sign = 1;

  static Index size(Index m, Index n) { return Group<N>::size(m, n) + m + n; }

  Factors(Group<N>& group, const View& a, Index m, Index n)
      : lu(group.load(a, m, n)),
        p(group.take(1, m).transposed()),
        q(group.take(1, n).transposed()) {}

  // By LAPACK's rule, in Crout's order: an entry is finished in registers, and stored once.
  DIFFQR_ROUTINE void pivot_by_rows(Prefetch<N>& prefetch) {
    const Matrix<N> a{lu.data, lu.rows, lu.columns, 1, lu.across}, t = a.transposed();
    const Index m = a.rows, n = a.columns;
    count_up(p), count_up(q);
    for (Index j = 0; j < m && j < n; ++j) {
      for (Index steps = n / 4; steps >= 0; --steps) prefetch.advance();
      subtract(block(a, j, j, m - j, 1), block(a, j, 0, m - j, j), block(a, 0, j, j, 1));
      if (j + 1 == m && m == n) break;
      Reals best = -1;
      N row = as_index<N>(j);
      for (Index i = j; i < m; ++i) {
        const auto better = best < magnitude(a(i, j));
        best = select(better, magnitude(a(i, j)), best), row = choose(better, as_index<N>(i), row);
      }
      exchange(a, p, j, row);
      scale_column(a, j);
      const Index rest = n - j - 1;
      subtract(block(t, j + 1, j, rest, 1), block(t, j + 1, 0, rest, j), block(t, 0, j, j, 1));
    }
  }

  // Each pivot is the largest entry that is left, as a multiple of its column's unit if given.
  DIFFQR_ROUTINE void pivot_completely(const Matrix<N>* units) {
    const Index n = lu.rows;
    count_up(p), count_up(q);
    for (Index j = 0; j < n; ++j) {
      Reals best = -1;
      N row = as_index<N>(j), column = row;
      for (Index c = j; c < n; ++c) {
        const Reals unit = units ? one_if_zero((*units)(c, 0)).re() : 1;
        for (Index i = j; i < n; ++i) {
          const Reals size = magnitude(lu(i, c)) / unit;
          const auto better = best < size;
          best = select(better, size, best);
          row = choose(better, as_index<N>(i), row),
          column = choose(better, as_index<N>(c), column);
        }
      }
      exchange(lu, p, j, row), exchange(lu.transposed(), q, j, column);
      if (units) exchange_rows(units->leading(n, 0), *units, j, column);
      scale_column(lu, j);
      for (Index c = j + 1; c < n; ++c) {
        for (Index i = j + 1; i < n; ++i) lu(i, c) = lu(i, c) - lu(i, j) * lu(j, c);
      }
    }
  }

 private:
  static Reals magnitude(N x) {
    return N::parts == 1 ? N::absolute(x.re()) : N::absolute(x.re()) + N::absolute(x.im());
  }
  void exchange(const Matrix<N>& a, const Matrix<N>& order, Index j, N other) {
    exchange_rows(a, order, j, other);
    sign = select(is_index(other, j), sign, -sign);
  }
  static void scale_column(const Matrix<N> lu, Index j) {
    const Divisor<N> pivot(one_if_zero(lu(j, j)));
    for (Index i = j + 1; i < lu.rows; ++i) lu(i, j) = lu(i, j) / pivot;
  }
};

enum class Part { lower, upper };
enum class Diagonal { unit, stored };

// Replaces B by T^-1 B, where T is that part of the square `t`.
template <typename N>
DIFFQR_ROUTINE void substitute(const Matrix<N> t, Part part, Diagonal diagonal, const Matrix<N> b,
                               Prefetch<N>& prefetch) {
  const Matrix<N> by_rows = b.transposed();
  const Index n = t.rows, l = b.columns;
  if (l == 1) {  // by columns of T, in which the subtractions do not wait for each other
    for (Index known = 0; known < n; ++known) {
      const Index j = part == Part::lower ? known : n - 1 - known;
      const N x = diagonal == Diagonal::unit ? b(j, 0) : b(j, 0) / Divisor<N>(t(j, j));
      const Index first = part == Part::lower ? j + 1 : 0;
      prefetch.advance();
      b(j, 0) = x;
      for (Index i = first; i < first + n - 1 - known; ++i) b(i, 0) = b(i, 0) - t(i, j) * x;
    }
    return;
  }
  for (Index known = 0; known < n; ++known) {
    const Index i = part == Part::lower ? known : n - 1 - known;
    const Index first = part == Part::lower ? 0 : i + 1;
    prefetch.advance();
    subtract(block(by_rows, 0, i, l, 1), block(by_rows, 0, first, l, known),
             block(t.transposed(), first, i, known, 1));
    if (diagonal == Diagonal::unit) continue;
    const Divisor<N> pivot(t(i, i));
    for (Index c = 0; c < l; ++c) b(i, c) = b(i, c) / pivot;
  }
}

}  // namespace
