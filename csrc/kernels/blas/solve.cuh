// X U^H = S for an upper triangular U of at most B x B. A team solves TR RM rows of S.
//
// In    u        (n, n), read on and above the diagonal
//       s        (m, n)
//       inverse  (1, n), optional: stands for 1 / conj(diagonal of U), which is then not read
// Out   x        (m, n); may alias s
// All strides are free, so flips and transposes give every other triangular system.
#pragma once
#include "../common/square.cuh"

template <typename T, int TR, int RM, int TC, int CN, int Threads>
struct Solve {
  static constexpr int threads = Threads, min_blocks = 1;
  static constexpr int B = TC * CN, team_size = TR * TC, teams = Threads / team_size;
  using Rows = Tile<T, TR, RM, TC, CN>;

  struct Args {
    View<T> u, s, inverse, x;
    Index count, tiles;  // teams in all, and for each matrix
    Index m, n, unit_diagonal;
  };
  struct Triangle {
    Square<T, B> u;
    T inverse[B];
  };
  struct Shared {
    Triangle of[teams];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const int team = thread_index() / team_size, member = thread_index() % team_size;
    const Index problem = Index(block_index()) * teams + team;
    const Index b = args.tiles == 1 ? problem : problem / args.tiles;
    const Index first = (problem - b * args.tiles) * Rows::rows;
    const bool live = problem < args.count;
    const int m = live ? covered(args.m - first, Rows::rows) : 0, n = args.n;

    Rows s(member);
    s.load(args.s.matrix(b).from(first, 0), m, n);
    const View<T> u = args.u.matrix(b);
    Triangle& triangle = shared.of[team];
    // Neighbouring lanes read neighbouring entries of U, whichever way it lies.
    constexpr int across = B < 32 ? B : 32, down = team_size / across;
    Tile<T, down, B / down, across, B / across> staged(member);
    const bool by_rows = u.col == 1 || u.col == -1;
    staged.load(by_rows ? u : u.transposed(), live ? n : 0, n);
    if (by_rows) {
      triangle.u.put(staged);
    } else {
      triangle.u.put_transposed(staged);
    }
#pragma unroll 1
    for (int j = member; j < n; j += team_size) {
      T inverse = T(1);
      if (live && args.inverse) {
        inverse = args.inverse.matrix(b).read(0, j);
      } else if (live && !args.unit_diagonal) {
        inverse = reciprocal(conj(u.read(j, j)));
      }
      triangle.inverse[j] = inverse;
    }
    sync_block();  // publishes U and its inverted diagonal
    substitute(s, triangle.u, triangle.inverse, n);
    s.store(args.x.matrix(b).from(first, 0), m, n);
  }
};
