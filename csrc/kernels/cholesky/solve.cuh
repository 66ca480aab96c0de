// C C^H X = B for n <= S N and a few columns, or the pullback of that. S lanes of a warp take a
// matrix, and each holds every S-th entry of a column.
//
// In    c      (n, n), read on and below the diagonal
//       b      (n, l)
//       x_bar  (n, l), for the pullback; then l <= Most
// Out   x      (n, l): the solution, or Bbar
//       c_bar  (n, n), for the pullback: -tril(Bbar (C^-1 B)^H + X (C^-1 Xbar)^H). It is written
//              conjugated if the view is
#pragma once
#include "triangles.cuh"

template <typename T, int S, int N, int Most, int Threads>
struct CholeskySolve {
  static constexpr int threads = Threads, min_blocks = 1, B = S * N, teams = Threads / S;
  static constexpr int columns = Most ? 2 : 1;  // that are solved side by side

  struct Args {
    View<T> c, b, x_bar, x, c_bar;
    Index batch, n, l;
  };
  struct Shared {
    Triangles<T, B, teams, Threads> c;
    T terms[Most ? teams : 1][Most ? 2 * Most : 1][2][Most ? B : 1];  // the two factors of each
  };

  // Solves with C, or with its adjoint. `inverse` has the reciprocals of C's diagonal.
  template <bool Adjoint>
  MEMBER void substitute(T (&v)[columns][N], const T (&inverse)[N], const Args& args,
                         Shared& shared) {
    const int team = thread_index() / S, lane = thread_index() % S;
    static_for<0, N>([&](auto index) {
      constexpr int K = Adjoint ? N - 1 - decltype(index)::value : decltype(index)::value;
      const int count = lesser(int(args.n) - K * S, S);
      const T scale = Adjoint ? conj(inverse[K]) : inverse[K];
#pragma unroll 2
      for (int step = 0; step < count; ++step) {
        const int owner = Adjoint ? count - 1 - step : step, k = K * S + owner;
        T known[columns];
#pragma unroll
        for (int e = 0; e < columns; ++e) known[e] = -shuffle(v[e][K] * scale, owner, S);
#pragma unroll
        for (int i = Adjoint ? 0 : K; i < (Adjoint ? K + 1 : N); ++i) {
          if (i == K && (Adjoint ? lane >= owner : lane <= owner)) continue;
          const int row = lane + i * S;
          const T entry = Adjoint ? shared.c.at(team, k, row) : shared.c.at(team, row, k);
          const T factor = Adjoint != bool(args.c.conjugated) ? conj(entry) : entry;
#pragma unroll
          for (int e = 0; e < columns; ++e) v[e][i] = multiply_add(factor, known[e], v[e][i]);
        }
      }
#pragma unroll
      for (int e = 0; e < columns; ++e) v[e][K] = v[e][K] * scale;
    });
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int team = thread_index() / S, lane = thread_index() % S;
    const Index first = block_index() * Index(teams), matrix = first + team;
    const int count = covered(args.batch - first, teams), n = args.n, m = team < count ? n : 0;
    shared.c.fetch(args.c.matrix(first), count, n, 0);
    T v[columns][N], inverse[N];
    const auto each = [&](auto&& f) {
#pragma unroll
      for (int e = 0; e < columns; ++e) {
#pragma unroll
        for (int i = 0; i < N; ++i) f(e, i, lane + i * S);
      }
    };
    const auto read = [&](int j) {
      each([&](int e, int i, int row) {
        v[e][i] =
            (e ? args.x_bar : args.b).matrix(matrix).read_where(row < m && j < args.l, row, j);
      });
    };
    read(0);
    await_copies<0>();
    sync_block();  // publishes the triangles
    each([&](int, int i, int row) {
      const T pivot = shared.c.at(team, row, row);
      inverse[i] = reciprocal(row >= m ? T(1) : args.c.conjugated ? conj(pivot) : pivot);
    });

    for (int j = 0; j < args.l; read(++j)) {
      substitute<false>(v, inverse, args, shared);
      if constexpr (Most > 0) {
        each(
            [&](int e, int i, int row) { shared.terms[team][2 * j + e][1][row] = -conj(v[e][i]); });
      }
      substitute<true>(v, inverse, args, shared);
      each([&](int e, int i, int row) {
        if constexpr (Most > 0) shared.terms[team][2 * j + 1 - e][0][row] = v[e][i];
        if (e == columns - 1) write_if(row < m, &args.x.matrix(matrix).at(row, j), v[e][i]);
      });
    }
    if constexpr (Most > 0) {
      sync_warp();  // publishes the terms, and frees C
#pragma unroll 1
      for (int row = 0; row < n; ++row) {
        for (int j = lane; j <= row; j += S) {
          T sum = T(0);
          for (int t = 0; t < 2 * args.l; ++t) {
            sum = multiply_add(shared.terms[team][t][0][row], shared.terms[team][t][1][j], sum);
          }
          shared.c.at(team, row, j) = args.c_bar.conjugated ? conj(sum) : sum;
        }
      }
      sync_block();  // publishes Cbar
      shared.c.store(args.c_bar.matrix(first), count, n, 0, [](T) { return T(0); });
    }
  }
};
