// The column order of pivoted QR alone, for matrices that fit in the registers of one block.
//
// In    a      (m, n), any strides
// Out   order  (1, n), as from Pivoted
// Needs what Householder does, and a single block.
//
// No column moves: each keeps the number of its place. Finished rows are zeroed. So all steps share
// one piece of code, which compiles quickly at sizes where Pivoted would not.
#pragma once
#include "../common/candidate.cuh"
#include "householder.cuh"

template <typename T, int TR, int RM, int TC, int CN, int Blocks, int Threads, int MinBlocks>
struct PivotOrder {
  static_assert(Blocks == 1, "pivoting stays in one block: reduce the matrix to its R first");
  using Plain = Householder<T, TR, RM, TC, CN, Blocks, Threads, MinBlocks>;
  using R = Real<T>;
  using Shared = typename Plain::Shared;
  static constexpr int threads = Threads, min_blocks = MinBlocks;

  struct Args {
    View<T> a;
    Indices order;
    Index count, m, n;
  };

  // That column's entry of a row.
  MEMBER T entry(const T (&row)[CN], int column) {
    T x = row[0];
#pragma unroll
    for (int c = 1; c < CN; ++c) x = c == column / TC ? row[c] : x;
    return shuffle(x, column % TC, TC);
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Index b = Index(block_index()) * Plain::teams + thread_index() / Plain::team_size;
    // A spare team works on zeros, since its warp's shuffles need it.
    const bool live = b < args.count;
    const int n = args.n, k = lesser(args.m, args.n);
    constexpr int N = Plain::N;

    typename Plain::Matrix a(thread_index() % Plain::team_size);
    a.load(args.a.matrix(b), live ? args.m : 0, n);
    typename Plain::Sums sums(shared.sums, a.tr, a.tc);
    R unscale[CN];
    int place[CN];
#pragma unroll
    for (int c = 0; c < CN; ++c) place[c] = a.column(c);
    Plain::equilibrate(a, sums, unscale);
#pragma unroll 1
    for (int j = 0; j < k; ++j) {
      T squares[CN] = {}, head[CN] = {}, x[RM], dot[CN];
      a.each([&](int i, int c) { squares[c] = T(add_square(a.at[i][c], real(squares[c]))); });
      sums.template reduce<Add, 0>(squares);
      // A key ranks columns by place, and names them too. NaN counts as zero, so some column wins.
      Candidate<R> best{-1, 0};
#pragma unroll
      for (int c = 0; c < CN; ++c) {
        const R size = fmax(root(real(squares[c])) * unscale[c], R(0));
        best.offer(place[c] >= j && place[c] < n ? size : R(-1), place[c] * N + a.column(c));
      }
      const int key = best.template among<TC>(), column = key % N;
#pragma unroll
      for (int c = 0; c < CN; ++c) {
        place[c] = a.column(c) == column ? j : place[c] == j ? key / N : place[c];
      }

      a.each([&](int i, int c) {
        head[c] = a.row(i) == j ? a.at[i][c] : head[c];
        a.at[i][c] = a.row(i) == j ? T(0) : a.at[i][c];
      });
#pragma unroll
      for (int i = 0; i < RM; ++i) x[i] = entry(a.at[i], column);
      Plain::template project<0, 0>(a, x, dot);
      sums.template sum_and_share<0>(dot, head, j % TR);
      const Reflector<T> h(entry(head, column), real(entry(dot, column)));
#pragma unroll
      for (int c = 0; c < CN; ++c) {
        const T weight = conj(h.tau) * multiply_add(conj(h.inverse), dot[c], head[c]);
        Plain::template subtract<0>(a, c, x, weight * h.inverse);
      }
    }
#pragma unroll
    for (int c = 0; c < CN; ++c) {
      const bool wanted = live && a.tr == 0 && a.column(c) < n;
      if (wanted) args.order.write(b, place[c], a.column(c));
    }
  }
};
