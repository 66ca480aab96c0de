// Substitution with a triangle of Numbers.
#pragma once

#include "products.h"

namespace {

// Solves X U^H = S in place. It reads U above the diagonal only; `inverse` stands for the
// reciprocals of U^H's diagonal. With `lower`, S and so X are lower triangular.
template <typename N>
DIFFQR_ROUTINE void substitute(const Matrix<N> s, const Matrix<N> u, const Matrix<N> inverse,
                               bool lower, Prefetch<N>& prefetch) {
  static_assert(Tile<N>::columns == 2, "a step solves for the two columns of a tile");
  const Matrix<N> u_t = u.leading(s.columns, s.columns).transposed();
  for (Index j = (s.columns + 1) / 2 * 2 - 2; j >= 0; j -= 2) {
    const bool pair = j + 1 < s.columns;
    for (Index i = lower ? j : 0; i < s.rows; i += Tile<N>::rows) {
      const Index last = lower && i + Tile<N>::rows < s.columns ? i + Tile<N>::rows : s.columns;
      prefetch.advance();
      const Tile<N> known = tile<false, true>(s, u_t, i, j, j + 2, last);
#pragma GCC unroll 4
      for (int r = 0; r < Tile<N>::rows; ++r) {
        if (i + r == s.rows) break;
        N sum = known.at[r][0];
        if (pair) {
          const N x = (s(i + r, j + 1) - known.at[r][1]) * inverse(0, j + 1);
          s(i + r, j + 1) = x, sum = sum + x * u(j, j + 1).conj();
        }
        s(i + r, j) = (s(i + r, j) - sum) * inverse(0, j);
      }
    }
  }
}

}  // namespace
