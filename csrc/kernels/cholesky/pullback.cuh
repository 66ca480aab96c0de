// The Hermitian G for which C^H G C has the lower triangle of `scale` C^H Cbar, for n <= S N.
//
// In    c, c_bar  (n, n), read on and below the diagonal, and there only the real part
// Out   g         (n, n), whole; may alias c_bar
// C is a product of n matrices that each have one row of it. Step k, from the last row up, adds
// that row's term of the product to Z and takes its matrix off both sides. With l and b the rows of
// C and of `scale` Cbar, and r = 1 / C_kk,
//     p = r Z[k, :]      Z_kk = r (p_k + b_k)      q = p + b - Z_kk l, which becomes Z[k, :]
//     Z_ij -= conj(l_i) p_j + conj(q_i) l_j        for i < k
//     Z_ik *= r,  Z_ij -= Z_ik l_j                 for i > k,
// each for j < k and in the lower triangle alone. That is n^3 / 2 products, and Z ends as G.
#pragma once
#include "triangles.cuh"

template <typename T, int S, int N, int Threads, int MinBlocks>
struct CholeskyPullback {
  static constexpr int threads = Threads, min_blocks = MinBlocks, B = S * N;
  using R = Real<T>;
  using Team = SquareTeam<S, Threads>;

  struct Args {
    View<T> c, c_bar, g;
    Index batch, n;
    double scale;
  };
  struct Shared {
    Board<T, S, N, Team::count> board;
    Triangles<T, B, Team::count, Threads> c, c_bar;
  };

  // Step k = K S + owner.
  template <int K>
  MEMBER void step(T (&z)[N][N], const Args& args, Shared& shared, const Team& team, int owner) {
    Notice<T, S, N> own;
    Notice<T, S, N>& cross = shared.board.of(team.index, owner, own);  // row k, and then column k
    if (team.tr == owner) {
#pragma unroll
      for (int c = 0; c <= K; ++c) {
        if (c < K || team.tc <= owner) cross.at(team.tc, c) = z[K][c];
      }
    }
    if (team.tc == owner) {
#pragma unroll
      for (int i = K; i < N; ++i) {
        if (i > K || team.tr > owner) cross.at(team.tr, i) = z[i][K];
      }
    }
    Team::sync();  // publishes both
    const int k = K * S + owner;
    const auto l = [&](int j) {
      const T x = shared.c.at(team.index, k, j);
      return args.c.conjugated ? conj(x) : x;
    };
    const auto b = [&](int j) {
      const T x = shared.c_bar.at(team.index, k, j) * R(args.scale);
      return args.c_bar.conjugated ? conj(x) : x;
    };
    const R r = reciprocal_in_range(real(l(k)));
    const R g = fma(real(cross.at(owner, K)), r, real(b(k))) * r;

    T p[K + 1], row[K + 1];
    cross.template read<0, K + 1>(team.tc, [&](int c, T x) {
      const bool before = c < K || team.tc < owner;
      p[c] = zero_unless(before, x * r), row[c] = zero_unless(before, l(team.tc + c * S));
    });
    cross.template read<0, N>(team.tr, [&](int i, T x) {
      const bool above = i < K || (i == K && team.tr < owner);
      T left = T(0), quotient = x * r;
      if (i <= K) {
        left = zero_unless(above, conj(l(team.tr + i * S)));
        const T q = conj(quotient + b(team.tr + i * S)) - left * g;
        quotient = above ? q : quotient;
      }
#pragma unroll
      for (int c = 0; c <= K; ++c) {
        if (c > i || (S == 1 && (c == K || i == K))) continue;
        if (i <= K) z[i][c] = multiply_add(-left, p[c], z[i][c]);
        z[i][c] = multiply_add(-quotient, row[c], z[i][c]);
      }
      if (i >= K && team.tc == owner) z[i][K] = quotient;
    });
    if (team.tr == owner) {
#pragma unroll
      for (int c = 0; c <= K; ++c) z[K][c] = p[c] + b(team.tc + c * S) - row[c] * g;
      if (team.tc == owner) z[K][K] = T(g);
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Team team;
    const Index first = block_index() * Index(Team::count);
    const int count = covered(args.batch - first, Team::count), n = args.n;
    shared.c.fetch(args.c.matrix(first), count, n, 0);
    shared.c_bar.fetch(args.c_bar.matrix(first), count, n, 0);
    await_copies<0>();
    sync_block();  // publishes the triangles

    T z[N][N] = {};
    static_for<0, N>([&](auto index) {
      constexpr int K = N - 1 - decltype(index)::value;
      if constexpr (S == 1) {
        if (K < n) step<K>(z, args, shared, team, 0);
      } else {
#pragma unroll 1
        for (int owner = lesser(n - K * S, S) - 1; owner >= 0; --owner) {
          step<K>(z, args, shared, team, owner);
        }
      }
    });

    Team::sync();  // frees the triangles
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int c = 0; c <= i; ++c) {
        if (c < i || team.tc <= team.tr) {
          shared.c.at(team.index, team.tr + i * S, team.tc + c * S) = z[i][c];
        }
      }
    }
    sync_block();  // publishes G
    shared.c.store(args.g.matrix(first), count, n, 0, [](T x) { return conj(x); });
  }
};
