// Least squares in one kernel, for a matrix that is not wide and fits in one block's registers.
// `diffqr/ops/qr/_lstsq.py` derives the steps, and names W, Z, U and y.
//
// In    a          (m, n), b  (m, sides). Any strides
// Out   x          (n, sides)
//       residuals  (1, sides), rank  (1, 1); optional
// Needs n <= m <= TR RM, n <= TC CN and sides <= TC.
//
// b takes one more slot of columns beside a, so the reflections reach it on their way. Without
// AnyRank there is no pivoting, and the rank is taken to be n.
#pragma once
#include "reveal.cuh"

template <typename T, int TR, int RM, int TC, int CN, int Threads, int MinBlocks, bool AnyRank>
struct LeastSquares {
  using R = Real<T>;
  static constexpr int threads = Threads, min_blocks = MinBlocks, N = TC * CN;
  using Revealing = Reveal<T, TR, RM, TC, CN, 1, Threads, MinBlocks>;
  using First = typename Revealing::First;
  using Second = typename Revealing::Second;
  using Matrix = Tile<T, TR, RM, TC, CN>;
  using Sides = Tile<T, TR, RM, TC, 1>;
  using Rows = Tile<T, TR, greater(1, TC / TR), TC, CN>;  // y^H: a row for each side

  struct Args {
    View<T> a, b, x;
    View<R> residuals;
    Indices rank;
    Index count, m, n, sides;
    double rtol, noise;
  };
  struct Scratch : Revealing::Factors {
    T y[TC][N + 1], x[TC][N + 1];
  };
  struct Shared {
    typename First::Shared first;
    typename Second::Shared second;
    Scratch team[First::teams];
  };

  const Args& args;
  Shared& shared;
  Scratch& own;
  const int team, member;
  const Index b;
  const int m, n;  // m is zero for a spare team, which then works on zeros

  DEVICE void load(Matrix& a, Sides& sides) const {
    a.load(args.a.matrix(b), m, n);
    sides.load(args.b.matrix(b), m, args.sides);
  }

  // Leaves R in `triangle` and (Q^H b)^H in `y`. With AnyRank, R is that of unit columns.
  DEVICE void reduce(typename First::Sums& sums) const {
    Matrix a(member);
    Sides sides(member);
    load(a, sides);
    typename First::Matrix both(member);
    both.each([&](int i, int c) { both.at[i][c] = c < CN ? a.at[i][c % CN] : sides.at[i][0]; });
    R weight[CN + 1];
    First::equilibrate(both, sums, weight);
    if constexpr (AnyRank) {
      Revealing::pivot(both, sums, weight, own, shared.first.steps[team], n);
    } else {
      First::template factor<CN>(both, sums, n, shared.first.steps[team], false);
    }
    both.each([&](int i, int c) {
      const int row = both.row(i);
      if (i * TR >= N || row >= N) return;
      const T value = First::below(both, i, c) || row >= n ? T(0) : both.at[i][c] * weight[c];
      (c < CN ? own.triangle.at[row][both.column(c % CN)] : own.y[both.tc][row]) =
          c < CN ? value : conj(value);
    });
    First::sync_team();  // publishes R, y, the norms and the order
  }

  DEVICE void invert_pivots(bool masked, R limit) const {
    for (int j = member; j < N; j += First::team_size) {
      const R pivot = real(own.triangle.at[j][j]);
      own.inverse[j] = T(masked && fabs(pivot) <= limit ? R(0) : 1 / pivot);
    }
    First::sync_team();  // publishes the inverses
  }

  // Solves Y triangle^H = Y over the first `columns`. `reversed` takes y's columns last to first.
  DEVICE void substitute_sides(int columns, bool reversed) const {
    Rows y(member);
    const auto place = [&](int i, int c) -> T& {
      return own.y[y.row(i)][reversed ? N - 1 - y.column(c) : y.column(c)];
    };
    y.each([&](int i, int c) { y.at[i][c] = y.row(i) < TC ? place(i, c) : T(0); });
    substitute(y, own.triangle, own.inverse, columns);
    y.each([&](int i, int c) {
      if (y.row(i) < TC) place(i, c) = y.at[i][c];
    });
  }

  // Row slot i of `matrix`, times the conjugate of `vector`.
  template <typename Any>
  DEVICE T row_times(const Any& matrix, int i, const T* vector) const {
    T sum = T(0);
#pragma unroll
    for (int c = 0; c < CN; ++c) {
      sum = multiply_add(matrix.at[i][c], conj(vector[matrix.column(c)]), sum);
    }
#pragma unroll
    for (int mask = 1; mask < TC; mask *= 2) sum = sum + shuffle_xor(sum, mask);
    return sum;
  }

  // Leaves in `x` the adjoint of the shortest solution of W P^T x = y.
  DEVICE void shorten() const {
    typename Second::Matrix w = Revealing::constraints(own, member, n, args.noise);
    typename Second::Sums sums(shared.second.sums, w.tr, w.tc);
    auto* steps = shared.second.steps[team];
    R unscale[CN];
    Second::equilibrate(w, sums, unscale);
    Second::factor(w, sums, n, steps, false);
    First::sync_team();  // publishes the steps, and frees R and its inverses
    // U^H with both axes reversed is upper triangular, as the substitution needs.
    w.each([&](int i, int c) {
      if (w.row(i) < N) {
        own.triangle.at[N - 1 - w.column(c)][N - 1 - w.row(i)] = conj(w.at[i][c]) * unscale[c];
      }
    });
    First::sync_team();  // publishes U
    invert_pivots(true, 0);
    substitute_sides(N, true);
    Second::expand(w, steps, n);
    Second::form_q(w, sums, n, steps);
    First::sync_team();  // publishes y
#pragma unroll 1
    for (int side = 0; side < args.sides; ++side) {
#pragma unroll
      for (int i = 0; i * TR < N; ++i) {
        const T x = row_times(w, i, own.y[side]);
        if (w.tc == 0 && w.row(i) < N) own.x[side][own.origin[w.row(i)]] = conj(x);
      }
    }
  }

  DEVICE void write_residuals(typename First::Sums& sums, const T (&x)[TC][N + 1]) const {
    Matrix a(member);
    Sides misses(member);
    load(a, misses);
#pragma unroll 1
    for (int side = 0; side < args.sides; ++side) {
#pragma unroll
      for (int i = 0; i < RM; ++i) {
        const T fit = row_times(a, i, x[side]);
        if (a.tc == side && a.row(i) < m) misses.at[i][0] = misses.at[i][0] - fit;
      }
    }
    T squares[CN + 1] = {};
    misses.each(
        [&](int i, int) { squares[CN] = T(add_square(misses.at[i][0], real(squares[CN]))); });
    sums.template reduce<Add, CN>(squares);
    write_if(m && a.tr == 0 && a.tc < args.sides, &args.residuals.matrix(b).at(0, a.tc),
             real(squares[CN]));
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int team = thread_index() / First::team_size, member = thread_index() % First::team_size;
    const Index b = Index(block_index()) * First::teams + team;
    const int m = b < args.count ? args.m : 0, n = args.n;
    Scratch& own = shared.team[team];
    const LeastSquares self{args, shared, own, team, member, b, m, n};
    typename First::Sums sums(shared.first.sums, member / TC, member % TC);

    self.reduce(sums);
    self.invert_pivots(AnyRank, R(args.rtol) * fabs(real(own.triangle.at[0][0])));
    if (args.rank && m && member == 0) {
      int rank = n;
      for (int j = 0; AnyRank && j < n; ++j) rank -= real(own.inverse[j]) == 0;
      args.rank.write(b, 0, rank);
    }
    self.substitute_sides(n, false);
    if constexpr (AnyRank) self.shorten();
    First::sync_team();  // publishes the solution
    const auto& x = AnyRank ? own.x : own.y;
    for (int e = member; m && e < n * args.sides; e += First::team_size) {
      const int i = e / int(args.sides), side = e % int(args.sides);
      args.x.matrix(b).at(i, side) = conj(x[side][i]);
    }
    if (args.residuals) self.write_residuals(sums, x);
  }
};
