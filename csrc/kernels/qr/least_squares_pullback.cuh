// The pullback of least squares in one kernel, at any rank. `diffqr/ops/qr/_lstsq.py` has the rule.
//
// In    a  (m, n); b  (m, sides); x, x_bar  (n, sides); rank  (1, 1). Any strides
//       residuals_bar  (1, sides), optional
// Out   a_bar  (m, n), row-major; b_bar  (m, sides)
// Needs n <= m <= TR RM and n <= TC CN.
//
// The adjoint of the pseudo-inverse, G^H = Q R11^-H U^-1 Z^H P^T, takes the place of the matrix.
// The right-hand sides then go through one by one.
#pragma once
#include "reveal.cuh"

template <typename T, int TR, int RM, int TC, int CN, int Threads, int MinBlocks>
struct LeastSquaresPullback {
  using R = Real<T>;
  static constexpr int threads = Threads, min_blocks = MinBlocks, N = TC * CN;
  using Revealing = Reveal<T, TR, RM, TC, CN, 0, Threads, MinBlocks>;
  using First = typename Revealing::First;
  using Second = typename Revealing::Second;
  using Matrix = typename First::Matrix;
  using Sums = typename First::Sums;

  struct Args {
    View<T> a, b, x;
    Indices rank;
    View<T> x_bar;
    View<R> residuals_bar;
    View<T> a_bar, b_bar;
    Index count, m, n, sides;
    double noise;
  };
  struct Shared {
    typename First::Shared first;
    typename Second::Shared second;
    typename Revealing::Factors team[First::teams];
  };

  const Args& args;
  Shared& shared;
  typename Revealing::Factors& own;
  const int team, member;
  const Index b;
  const int m, n, rank;  // m is zero for a spare team, which then works on zeros

  // Publishes the R of a factored matrix, and the inverses of its first `rank` pivots.
  template <typename Factored>
  DEVICE void put_triangle(Factored& a, const R (&weight)[CN]) const {
    a.each([&](int i, int c) {
      const int row = a.row(i), column = a.column(c);
      if (i * TR >= N || row >= N) return;
      own.triangle.at[row][column] = row > column ? T(0) : a.at[i][c] * weight[c];
    });
    First::sync_team();  // publishes R, and all else that the factorisation left
    for (int j = member; j < N; j += First::team_size) {
      own.inverse[j] = T(j < rank ? 1 / real(own.triangle.at[j][j]) : R(0));
    }
    First::sync_team();  // publishes the inverses
  }

  // h times the adjoint of what is in `triangle`.
  DEVICE Matrix turned(const Matrix& h) const {
    Matrix sum(member);
    sum.clear();
    static_for<0, CN>([&](auto index) {
      constexpr int C = decltype(index)::value;
#pragma unroll 1
      for (int k = C * TC; k < lesser(n, (C + 1) * TC); ++k) {
        T left[RM];
        First::template fetch<0, C>(h, k - C * TC, left);
#pragma unroll
        for (int c = 0; c < CN; ++c) {
          First::template subtract<0>(sum, c, left, -conj(own.triangle.at[sum.column(c)][k]));
        }
      }
    });
    return sum;
  }

  DEVICE Matrix inverse_adjoint(Sums& sums) const {
    Matrix h(member);
    R weight[CN];
    auto* steps = shared.first.steps[team];
    h.load(args.a.matrix(b), m, n);
    First::equilibrate(h, sums, weight);
    Revealing::pivot(h, sums, weight, own, steps, n);
    put_triangle(h, weight);
    First::expand(h, steps, n);
    First::form_q(h, sums, n, steps);
    substitute(h, own.triangle, own.inverse, n);

    typename Second::Matrix w = Revealing::constraints(own, member, n, args.noise);
    typename Second::Sums w_sums(shared.second.sums, w.tr, w.tc);
    auto* w_steps = shared.second.steps[team];
    Second::equilibrate(w, w_sums, weight);
    Second::factor(w, w_sums, n, w_steps, false);
    First::sync_team();  // frees R and its inverses
    put_triangle(w, weight);
    substitute_forward(h, own.triangle, own.inverse, n);
    Second::expand(w, w_steps, n);
    Second::form_q(w, w_sums, n, w_steps);
    First::sync_team();  // frees U
    w.each([&](int i, int c) {
      if (w.row(i) < N) own.triangle.at[own.origin[w.row(i)]][w.column(c)] = w.at[i][c];
    });
    First::sync_team();  // publishes P Z
    return turned(h);
  }

  // out = matrix (scale v), and out = matrix^H v.
  MEMBER void times(const Matrix& matrix, const T (&v)[CN], R scale, T (&out)[RM]) {
#pragma unroll
    for (int i = 0; i < RM; ++i) {
      out[i] = T(0);
#pragma unroll
      for (int c = 0; c < CN; ++c) out[i] = multiply_add(matrix.at[i][c] * scale, v[c], out[i]);
#pragma unroll
      for (int mask = 1; mask < TC; mask *= 2) out[i] = out[i] + shuffle_xor(out[i], mask);
    }
  }
  MEMBER void adjoint_times(const Matrix& matrix, const T (&v)[RM], R scale, Sums& sums,
                            T (&out)[CN]) {
#pragma unroll
    for (int c = 0; c < CN; ++c) {
      out[c] = T(0);
#pragma unroll
      for (int i = 0; i < RM; ++i) {
        out[c] = multiply_add(conj(matrix.at[i][c] * scale), v[i], out[c]);
      }
    }
    sums.template reduce<Add, 0>(out);
  }

  // Adds one right-hand side's terms to `a_bar`. `size` and `shrink` keep G G^H within range.
  DEVICE void pull_side(const Matrix& h, Sums& sums, Index side, R size, R shrink,
                        Matrix& a_bar) const {
    T x[CN], x_bar[CN], tilt[CN], free[CN], misses[RM], f[RM], weights[RM];
#pragma unroll
    for (int c = 0; c < CN; ++c) {
      const bool inside = m && h.column(c) < n;
      x[c] = args.x.matrix(b).read_where(inside, h.column(c), side);
      x_bar[c] = args.x_bar.matrix(b).read_where(inside, h.column(c), side);
    }
    const R residual_bar =
        args.residuals_bar.matrix(b).read_where(m && args.residuals_bar, 0, side);
    Matrix a(member);
    a.load(args.a.matrix(b), m, n);
    times(a, x, 1, misses);
    times(h, x_bar, 1, f);
    adjoint_times(a, f, 1, sums, free);
    adjoint_times(h, f, size, sums, tilt);
    times(h, x, size, weights);
#pragma unroll
    for (int c = 0; c < CN; ++c) free[c] = rank < n ? (x_bar[c] - free[c]) * shrink : T(0);
#pragma unroll
    for (int i = 0; i < RM; ++i) {
      const bool inside = h.row(i) < m;
      const T given = args.b.matrix(b).read_where(inside, h.row(i), side);
      const T miss = rank == m ? T(0) : given - misses[i], weight = rank < n ? weights[i] : T(0);
      const T b_bar = args.residuals_bar ? f[i] + miss * (2 * residual_bar) : f[i];
      write_if(inside && h.tc == 0, &args.b_bar.matrix(b).at(h.row(i), side), b_bar);
#pragma unroll
      for (int c = 0; c < CN; ++c) {
        T& sum = a_bar.at[i][c];
        sum = multiply_add(miss * shrink, conj(tilt[c]), sum);
        sum = multiply_add(weight, conj(free[c]), sum);
        sum = multiply_add(-b_bar, conj(x[c]), sum);
      }
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int team = thread_index() / First::team_size, member = thread_index() % First::team_size;
    const Index b = Index(block_index()) * First::teams + team;
    const int m = b < args.count ? args.m : 0, n = args.n, rank = m ? args.rank.read(b, 0) : 0;
    const LeastSquaresPullback self{args, shared, shared.team[team], team, member, b, m, n, rank};
    Sums sums(shared.first.sums, member / TC, member % TC);

    const Matrix h = self.inverse_adjoint(sums);
    R longest = 0;
    for (int j = 0; j < n; ++j) longest = fmax(longest, self.own.norm[j]);
    const int e = scaling_exponent(longest, 0);
    Matrix a_bar(member);
    a_bar.clear();
#pragma unroll 1
    for (Index side = 0; side < args.sides; ++side) {
      self.pull_side(h, sums, side, power_of_two<R>(-e), power_of_two<R>(e), a_bar);
    }
    a_bar.store(row_major(args.a_bar.matrix(b)), m, n);
  }
};
