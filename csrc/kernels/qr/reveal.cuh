// What least squares and its pullback share: the factors that reveal the rank, for a matrix in one
// block's registers. `diffqr/ops/qr/_rank.py` names R11, K and W.
#pragma once
#include "../common/square.cuh"
#include "pivoted.cuh"

// The matrix has CN slots of columns. `Extra` more take the reflections too.
template <typename T, int TR, int RM, int TC, int CN, int Extra, int Threads, int MinBlocks>
struct Reveal {
  using R = Real<T>;
  static constexpr int N = TC * CN;
  using Pivoting = Pivoted<T, TR, RM, TC, CN + Extra, 1, Threads, MinBlocks>;
  using First = typename Pivoting::Plain;
  using Second = Householder<T, TR, greater(1, N / TR), TC, CN, 1, Threads, MinBlocks>;  // for W^H

  struct Factors {
    Square<T, N> triangle;
    T inverse[N];  // of the triangle's diagonal; zero for a dead pivot
    R norm[N];     // of each column of the matrix
    int origin[N];
  };

  // Factors an equilibrated matrix, pivoting as if its columns had equal norms. `weight` comes from
  // the equilibration, and then takes R to that of unit columns. Writes the norms and the order.
  MEMBER void pivot(typename First::Matrix& a, typename First::Sums& sums, R (&weight)[CN + Extra],
                    Factors& own, typename First::Step* steps, int n) {
    T squares[CN + Extra];
    float origin[CN + Extra];
    Pivoting::template square_columns<0, 0>(a, sums, 0, squares);
#pragma unroll
    for (int c = 0; c < CN; ++c) {
      const R norm = root(real(squares[c]));
      if (a.tr == 0) own.norm[a.column(c)] = norm * weight[c];
      weight[c] = norm == 0 ? R(0) : reciprocal_in_range(norm);
    }
    Pivoting::template factor<CN>(a, sums, weight, origin, n, n, steps, false);
#pragma unroll
    for (int c = 0; c < CN; ++c) {
      if (a.tr == 0) own.origin[a.column(c)] = origin[c];
    }
  }

  // W^H, from R11^-1 R: exact ones and zeros in the live columns, and no entry as small as noise.
  MEMBER typename Second::Matrix constraints(const Factors& own, int member, int n, R noise) {
    typename Second::Matrix w(member);
    w.each([&](int i, int c) {
      w.at[i][c] = w.row(i) < n ? conj(own.triangle.at[w.column(c)][w.row(i)]) : T(0);
    });
    substitute(w, own.triangle, own.inverse, n);
    w.each([&](int i, int c) {
      const int j = lesser(w.row(i), N - 1);
      const T k = magnitude(w.at[i][c]) <= noise ? T(0) : w.at[i][c];
      const T unit = real(own.inverse[j]) != 0 ? T(j == w.column(c) ? 1 : 0) : k;
      w.at[i][c] = w.row(i) < n ? unit * own.norm[own.origin[j]] : T(0);
    });
    return w;
  }
};
