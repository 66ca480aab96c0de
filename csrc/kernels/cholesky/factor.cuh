// A = C C^H for n <= S N, in the registers of S x S threads; and X C^H = B for rows B below A.
//
// In    a         (n, n), read on and below the diagonal, and there only the real part
//       below     (m, n), if Extra > 0: each of a matrix's `parts` blocks takes Extra S rows, and
//                 factors A for itself
//       previous  optional: a matrix counts as bad if its first entry here is NaN
// Out   c         (n, n), whole: lower triangular, or all NaN if A is bad. It may alias a only
//                 if there is one part
//       x         (m, n), with zeros from a failed pivot on; may alias `below`
//       above     (n, m): zeros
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
    View<T> a, below, previous, c, x, above;
    Index batch, parts, m, n;
  };
  struct Shared {
    Board<T, S, M, Team::count> board;
    Triangles<T, B, Team::count, Threads> triangles;
  };

  // Calls f(slot, address, inside) for this thread's entries of the rows below, in column slot c.
  template <typename F>
  MEMBER void each_below(const View<T>& rows, const Team& team, int c, int m, int corner, F&& f) {
    T* address = &rows.at(team.tr, team.tc + c * S - corner);
#pragma unroll
    for (int i = 0; i < Extra; ++i, address += S * rows.row) {
      f(N + i, address, team.tr + i * S < m && team.tc + c * S >= corner);
    }
  }

  // Eliminates the columns of slot C, and divides them by the roots of their pivots.
  template <int C>
  MEMBER void eliminate(T (&at)[M][N], Shared& shared, const Team& team, int corner, bool& good) {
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
    const Root<R> root(own_pivot);
    const R inverse = root.divide(1);
#pragma unroll
    for (int i = C; i < M; ++i) {
      at[i][C] = i == C && team.tr == team.tc ? T(root.value) : at[i][C] * inverse;
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    // A warp of 8 x 4 beat one of 2 x 16 by 3% on an H100, and still writes half a sector at least.
    const Team team(Extra > 0 && args.x.row == 1 ? 1 : lesser(S, 4));
    const Index first =
        Extra ? block_index() / unsigned(args.parts) : block_index() * Index(Team::count);
    const int part = Extra ? block_index() - first * args.parts : 0, top = part * Extra * S;
    const int count = covered(args.batch - first, Team::count),
              m = covered(args.m - top, Extra * S);
    // The matrix lies in the last rows and columns, so a small one skips the costliest steps.
    const int n = args.n, corner = B - n;
    const View<T> x = args.x.matrix(first).from(top, 0);
    T at[M][N];
#pragma unroll
    for (int c = 0; c < N; ++c) {
      each_below(args.below.matrix(first).from(top, 0), team, c, m, corner,
                 [&](int i, const T* from, bool inside) { read_if(inside, from, at[i][c]); });
    }
    const R before = real(args.previous.matrix(first + team.index)
                              .read_where(args.previous && team.index < count, 0, 0));
    shared.triangles.fetch(args.a.matrix(first), count, n, corner);
    if constexpr (Extra > 0) {
      const View<T> above = args.above.matrix(first).from(0, top);
      const bool by_columns = above.row == 1;
      Tile<T, S, N, S, Extra> zeros(thread_index());
      if (by_columns) zeros.tr = thread_index() % S, zeros.tc = thread_index() / S;
      zeros.store(above, n, m, [](int, int) { return T(0); });
    }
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
    static_for<0, N>([&](auto index) {
      constexpr int C = decltype(index)::value;
      eliminate<C>(at, shared, team, corner, good);
      each_below(x, team, C, m, corner, [&](int i, T* to, bool inside) {
        write_if(inside, to, zero_unless(good, at[i][C]));
      });
    });

    // All reads of the triangle came before the team's last barrier.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int power = Format<R>::bias - int(to_bits(down[i]) >> Format<R>::mantissa);
      const R up = good ? power_of_two<R>(power) : not_a_number<R>();
#pragma unroll
      for (int c = 0; c <= i; ++c) {
        if (i > c || team.tr >= team.tc) entry(i, c) = at[i][c] * up;
      }
    }
    sync_block();  // publishes the factors
    const auto zero_or_nan = [](T x) { return x - x; };
    shared.triangles.store(args.c.matrix(first), count, n, corner, zero_or_nan, part,
                           Extra ? args.parts : 1);
  }
};

// Finishes a blocked factor whose rows are dense. A warp takes a few of those.
//
// In    blocks  (n, width), optional: the diagonal blocks, stacked, but for the first and the last
// Out   c       (n, n): gets those blocks, or NaN throughout if its last entry is NaN
template <typename T>
struct CholeskyFinish {
  static constexpr int threads = 256, min_blocks = 1, rows = 4, widest = 128;
  struct Args {
    View<T> blocks, c;
    Index n, width, bands;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const unsigned b = block_index() / unsigned(args.bands);
    const int lane = thread_index() % 32, n = args.n, width = args.width;
    const int top =
        ((block_index() - b * args.bands) * (threads / 32) + thread_index() / 32) * rows;
    const int left = top & -width;
    const View<T> c = row_major(args.c.matrix(b));
    const Real<T> last = real(c.at(n - 1, n - 1));
    if (last != last) {
      for (int i = top; i < lesser(top + rows, n); ++i) {
        for (int j = lane; j < n; j += 32) c.at(i, j) = not_a_number<T>();
      }
    } else if (args.blocks && left > 0 && left + width < n) {
      Tile<T, 1, rows, 32, widest / 32> block(lane);
      block.load(row_major(args.blocks.matrix(b)).from(top, 0), rows, width);
      block.store(c.from(top, left), rows, width);
    }
  }
};
