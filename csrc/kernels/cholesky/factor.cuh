// A = C C^H for n <= S N, in the registers of S x S threads; and X C^H = B for rows B below A.
//
// In    a         (n, n), read on and below the diagonal, and there only the real part
//       below     (m, n), if Extra > 0: each of a matrix's `parts` blocks takes Extra S rows, and
//                 factors A for itself
//       previous  optional: a matrix counts as bad if its first entry here is NaN
// Out   c         (n, n), whole: lower triangular, or all NaN if A is bad. Must not alias a
//       x         (m, n), or zeros if A is bad; may alias `below`
// A is bad unless it is finite and positive definite. It is scaled by powers of two to a diagonal
// near 1, and factored as L D L^H, so that a step waits for one reciprocal and no root.
#pragma once
#include "triangles.cuh"

template <typename T, int S, int N, int Extra, int Threads, int MinBlocks>
struct Cholesky {
  static constexpr int threads = Threads, min_blocks = MinBlocks, B = S * N, M = N + Extra;
  using R = Real<T>;
  using Team = SquareTeam<S, Threads>;
  static_assert(Extra == 0 || Team::count == 1, "rows below need a block for each matrix");

  struct Args {
    View<T> a, below, previous, c, x;
    Index batch, parts, m, n;
  };
  struct Shared {
    Board<T, S, M, Team::count> board;
    Triangles<T, B, Team::count, Threads> triangles;
  };

  // Calls f(slot, slot, address, inside) for this thread's entries of the rows below.
  template <typename F>
  MEMBER void each_below(const View<T>& rows, const Team& team, int m, int corner, F&& f) {
#pragma unroll
    for (int i = 0; i < Extra; ++i) {
      T* address = &rows.at(team.tr + i * S, team.tc - corner);
#pragma unroll
      for (int c = 0; c < N; ++c, address += S * rows.col) {
        f(N + i, c, address, team.tr + i * S < m && team.tc + c * S >= corner);
      }
    }
  }

  // Eliminates the columns of slot C. Returns the pivot of this thread's column.
  template <int C>
  MEMBER R eliminate(T (&at)[M][N], Shared& shared, const Team& team, int corner, bool& good) {
    // The diagonal is far larger than its updates, so it takes them as one sum.
    T pending[N] = {};
    R own_pivot = 1;
#pragma unroll 1
    for (int owner = greater(corner - C * S, 0); owner < S; ++owner) {
      Notice<T, S, M> own;
      Notice<T, S, M>& column = shared.board.of(team.index, owner, own);
      if (team.tc == owner) {
#pragma unroll
        for (int i = C; i < M; ++i) column.at(S == 1 ? 0 : team.tr, i) = at[i][C];
      }
      Team::sync();  // publishes the column
      const R pivot = real(column.at(S == 1 ? 0 : owner, C));
      const R factor = -reciprocal_in_range(pivot);
      good = good && pivot >= power_of_two<R>(1 - Format<R>::bias) && pivot < 8;
      if (team.tc == owner) own_pivot = pivot;
      T right[N];
      column.template read<C, N>(team.tc, [&](int c, T x) { right[c] = conj(x) * factor; });
      right[C] = zero_unless(team.tc > owner, right[C]);
      column.template read<C + (S == 1), M>(team.tr, [&](int i, T left) {
        if (i == C) left = zero_unless(team.tr > owner, left);
#pragma unroll
        for (int c = C + (S == 1); c < N; ++c) {
          T& sum = c == i && c > C && S > 1 ? pending[c] : at[i][c];
          if (c <= i) sum = multiply_add(left, right[c], sum);
        }
      });
      if (S == 1) break;
    }
#pragma unroll
    for (int c = C + 1; c < N && S > 1; ++c) at[c][c] = at[c][c] + pending[c];
    return own_pivot;
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Team team(Extra > 0 && args.x.row == 1);
    const Index first =
        Extra ? block_index() / unsigned(args.parts) : block_index() * Index(Team::count);
    const Index top = Extra ? (block_index() - first * args.parts) * (Extra * S) : 0;
    const int count = covered(args.batch - first, Team::count),
              m = covered(args.m - top, Extra * S);
    // The matrix lies in the last rows and columns, so a small one skips the costliest steps.
    const int n = args.n, corner = B - n;
    shared.triangles.fetch(args.a.matrix(first), count, n, corner);
    T at[M][N];
    each_below(args.below.matrix(first).from(top, 0), team, m, corner,
               [&](int i, int c, const T* from, bool inside) { read_if(inside, from, at[i][c]); });
    const R before = real(args.previous.matrix(first + team.index)
                              .read_where(args.previous && team.index < count, 0, 0));
    await_copies<0>();
    sync_block();  // publishes the triangles

    const auto entry = [&](int i, int c) -> T& {
      return shared.triangles.at(team.index, team.tr + i * S, team.tc + c * S);
    };
    const auto exponent = [&](int j) {
      return scaling_exponent(real(shared.triangles.at(team.index, j, j)), 0) >> 1;
    };
    R down[N];
#pragma unroll
    for (int i = 0; i < N; ++i) down[i] = power_of_two<R>(exponent(team.tr + i * S));
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const R across = power_of_two<R>(exponent(team.tc + c * S));
#pragma unroll
      for (int i = c; i < M; ++i) {
        if (i < N) at[i][c] = (i > c || team.tr >= team.tc ? entry(i, c) : T(0)) * down[i];
        at[i][c] = (args.a.conjugated ? conj(at[i][c]) : at[i][c]) * across;
      }
    }

    bool good = before == before;
    R pivots[N];
    static_for<0, N>([&](auto index) {
      constexpr int C = decltype(index)::value;
      pivots[C] = eliminate<C>(at, shared, team, corner, good);
    });

    // All reads of the triangle came before the team's last barrier.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      down[i] =
          good ? power_of_two<R>(Format<R>::bias - int(to_bits(down[i]) >> Format<R>::mantissa))
               : not_a_number<R>();
    }
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const Root<R> root(pivots[c]);
      const R inverse = root.divide(1);
#pragma unroll
      for (int i = c; i < M; ++i) {
        at[i][c] = i == c && team.tr == team.tc ? T(root.value) : at[i][c] * inverse;
        if (i < N && (i > c || team.tr >= team.tc)) entry(i, c) = at[i][c] * down[i];
      }
    }
    each_below(args.x.matrix(first).from(top, 0), team, m, corner,
               [&](int i, int c, T* to, bool inside) {
                 write_if(inside, to, zero_unless(good, at[i][c]));
               });
    if (top > 0) return;
    sync_block();  // publishes the factors
    shared.triangles.store(args.c.matrix(first), count, n, corner, [](T x) { return x - x; });
  }
};

// Finishes a blocked factor, a block for each tile of 64 x 64.
//
// In    blocks  (n, 2^shift): the factors of the diagonal blocks, stacked. The last is NaN if the
//               matrix is bad
// Out   c       (n, n): gets those blocks and the zeros above them, or NaN throughout
template <typename T>
struct CholeskyFinish {
  static constexpr int threads = 256, min_blocks = 1, side = 64, step = threads / side;
  struct Args {
    View<T> blocks, c;
    Index n, shift, tiles;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const unsigned band = block_index() / unsigned(args.tiles), b = band / unsigned(args.tiles);
    const int outer = (band - b * args.tiles) * side + thread_index() / side;
    const int inner = (block_index() - band * args.tiles) * side + thread_index() % side;
    const int n = args.n, shift = args.shift;
    const bool by_columns = args.c.row == 1;
    const View<T> blocks = args.blocks.matrix(b), c = args.c.matrix(b);
    const Real<T> flag = real(blocks.at(n - 1, 0));
    const auto each = [&](auto&& f) {
#pragma unroll
      for (int e = 0; e < side / step; ++e) {
        const int i = by_columns ? inner : outer + e * step,
                  j = by_columns ? outer + e * step : inner;
        f(e, i, j, i < n && j < n);
      }
    };
    T values[side / step];
    each([&](int e, int i, int j, bool inside) {
      values[e] = blocks.read_where(inside && i >> shift == j >> shift, i, j & ((1 << shift) - 1));
    });
    each([&](int e, int i, int j, bool inside) {
      write_if(inside && (flag != flag || i >> shift <= j >> shift), &c.at(i, j),
               flag != flag ? not_a_number<T>() : values[e]);
    });
  }
};
