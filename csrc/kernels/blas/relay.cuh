// X U^H = S for an upper triangular U of any size, and a few rows. For each row, a chain of blocks
// takes W unknowns each, from the last on. A block subtracts the terms of those before it as they
// become known, so U is read once, and by many blocks at a time.
//
// In    u, s, inverse  as in solve.cuh
//       mail           (m, n + 1) of zeros: the unknowns as they are passed on, and a counter
// Out   x              (m, n); may alias s
// Blocks take their places in the order in which they start, so none waits for one that has not.
#pragma once
#include "../common/tile.cuh"

template <typename T, int W>
struct Relay {
  static constexpr int threads = 256, min_blocks = 1, S = 16, N = W / S, L = W / 32;
  using R = Real<T>;
  using Bits = typename Format<R>::Bits;

  struct Args {
    View<T> u, s, inverse, mail, x;
    Index m, n, links, unit_diagonal;
  };
  struct Shared {
    T u[W][W + 1], sums[S][W + 1], known[2][W];
    int link;
  };

  // Zero means that nothing has come yet, so the bits are flipped. All ones would be a NaN, as is
  // what goes in its place.
  MEMBER void post(T& to, T x) {
    const auto encode = [](R part) { return ~to_bits(part) ? ~to_bits(part) : Bits(1); };
    Bits* words = reinterpret_cast<Bits*>(&to);
    store_visibly(words, encode(real(x)));
    if constexpr (is_complex<T>) store_visibly(words + 1, encode(imag(x)));
  }
  MEMBER T await(const T& from) {
    const Bits* words = reinterpret_cast<const Bits*>(&from);
    Bits re, im = 1;
    do {
      re = load_afresh(words);
      if constexpr (is_complex<T>) im = load_afresh(words + 1);
    } while (re == 0 || im == 0);
    return from_parts<T>(from_bits(Bits(~re)), from_bits(Bits(~im)));
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int t = thread_index();
    const Index system = block_index() / unsigned(args.links), b = system / args.m;
    const Index side = system - b * args.m;
    T* mail = &args.mail.matrix(b).at(side, 0);
    if (t == 0) shared.link = take_ticket(reinterpret_cast<unsigned*>(mail + args.n));
    sync_block();  // publishes the ticket
    const Index top = (args.links - 1 - shared.link) * W;
    const int n = covered(args.n - top, W);

    const View<T> u = args.u.matrix(b).from(top, 0);
    const bool by_columns = u.row == 1 || u.row == -1;
    const int tr = by_columns ? t % S : t / S, tc = by_columns ? t / S : t % S;
    T tile[N][N], sums[N] = {}, own[L], inverse[L];
    const auto each = [&](auto&& f) {
#pragma unroll
      for (int e = 0; e < N * N; ++e) f(e / N, e % N, tr + e / N * S, tc + e % N * S);
    };
    each([&](int i, int c, int row, int column) {
      tile[i][c] = u.read_where(row < column && column < n, row, top + column);
    });
#pragma unroll
    for (int i = 0; i < L; ++i) {
      const int row = t + 32 * i;
      const bool live = t < 32 && row < n, divides = live && !args.inverse && !args.unit_diagonal;
      own[i] = args.s.matrix(b).read_where(live, side, top + row);
      const T pivot = u.read_where(divides, row, top + row);
      inverse[i] = divides ? reciprocal(conj(pivot)) : T(1);
      if (live && args.inverse) inverse[i] = args.inverse.matrix(b).read(0, top + row);
    }
    each([&](int i, int c, int row, int column) { shared.u[column][row] = -conj(tile[i][c]); });

    int turn = 0;
    for (Index left = (args.links - 1) * W; left > top; left -= W, turn ^= 1) {
      each([&](int i, int c, int row, int column) {
        tile[i][c] = u.read_where(left + column < args.n, row, left + column);
      });
      if (t < W) shared.known[turn][t] = left + t < args.n ? await(mail[left + t]) : T(0);
      sync_block();  // publishes these unknowns
      each([&](int i, int c, int, int column) {
        sums[i] = multiply_add(conj(tile[i][c]), shared.known[turn][column], sums[i]);
      });
    }
#pragma unroll
    for (int i = 0; i < N; ++i) shared.sums[tc][tr + i * S] = sums[i];
    sync_block();  // publishes the sums, and the triangle
    if (t >= 32) return;

#pragma unroll
    for (int i = 0; i < L; ++i) {
      T parts[4] = {};
#pragma unroll
      for (int c = 0; c < S; ++c) parts[c % 4] = parts[c % 4] + shared.sums[c][t + 32 * i];
      own[i] = own[i] - ((parts[0] + parts[1]) + (parts[2] + parts[3]));
    }
    static_for<0, L>([&](auto index) {
      constexpr int K = L - 1 - decltype(index)::value;
#pragma unroll 8
      for (int owner = 31; owner >= 0; --owner) {
        const T x = shuffle(own[K] * inverse[K], owner, 32);
#pragma unroll
        for (int i = 0; i <= K; ++i) {
          const T next = multiply_add(shared.u[32 * K + owner][t + 32 * i], x, own[i]);
          own[i] = i < K || t < owner ? next : own[i];
        }
      }
      if (const int row = t + 32 * K; row < n) {
        post(mail[top + row], own[K] * inverse[K]);
        args.x.matrix(b).at(side, top + row) = own[K] * inverse[K];
      }
    });
  }
};
