// The pullback of lu_solve for a few right-hand sides: whole for a matrix that fits on chip, and
// otherwise its products. They are bound by memory, so each passes over the packed factors once.
#pragma once
#include "../common/map.cuh"
#include "pivot.cuh"
#include "stage.cuh"

// The operands are those of SolvePullback, with `lu` itself for h. A block takes a matrix of up to
// 32 N rows, and each lane N of those. One warp solves. Shared memory leaves room for few blocks,
// so further warps help to move the matrices. Needs l <= Most.
template <typename T, int N, int Most, int Warps>
struct FewSidesPullback {
  static constexpr int threads = 32 * Warps, min_blocks = 1, B = 32 * N;
  struct Args {
    View<T> lu, x, x_bar, lu_bar, b_bar;
    Indices order;
    Index n, l, adjoint;
  };
  struct Shared {
    Stage<T, B, B> lu;
    T x[Most][B], y[Most][B], z[Most][B], w[Most][B];
    int order[B];
    bool valid;
  };

  template <typename F>
  MEMBER void each_row(F&& f) {
#pragma unroll
    for (int s = 0; s < N; ++s) f(s, thread_index() % 32 + 32 * s);
  }

  // Solves with a triangle of h(i, k), in place of this lane's entries.
  template <typename H>
  MEMBER void substitute(T (&v)[N], int n, bool upper, bool divides, H&& h) {
    Divisor<T> pivots[N];
    each_row([&](int s, int i) { pivots[s] = Divisor<T>(h(i, i)); });
#pragma unroll 2
    for (int step = 0; step < n; ++step) {
      const int j = upper ? n - 1 - step : step;
      T own = v[0];
      each_row([&](int s, int) {
        if (j / 32 == s) own = divides ? pivots[s].divide(v[s]) : v[s];
      });
      const T known = shuffle(own, j % 32, 32);
      each_row([&](int s, int i) {
        v[s] = i == j ? known : (i < j) == upper ? multiply_add(-h(i, j), known, v[s]) : v[s];
      });
    }
  }

  // Reads this lane's part of the order, and returns whether the whole is a permutation.
  MEMBER bool read_order(const Args& args, Shared& shared, int (&order)[N]) {
    unsigned faults = 0;
    each_row([&](int s, int i) {
      const Index index = i < args.n ? args.order.read(block_index(), i) : i;
      const bool inside = i >= args.n || (0 <= index && index < args.n);
      order[s] = inside ? index : i, faults |= !inside;
    });
    each_row([&](int s, int i) { shared.order[i] = order[s]; });
    sync_warp();  // publishes the order
    int equals = 0;
#pragma unroll 4
    for (int k = 0; k < B; ++k)
      each_row([&](int s, int) { equals += shared.order[k] == order[s]; });
    const bool valid = greatest_among<32>(faults | (equals != N)) == 0;
    each_row([&](int s, int i) { order[s] = valid ? order[s] : i; });
    return valid;
  }

  // Writes b_bar, and leaves the factors of lu_bar in shared memory.
  MEMBER void solve(const Args& args, Shared& shared, const int (&order)[N], bool valid) {
    const Index b = block_index();
    const int n = args.n, l = args.l;
    const bool adjoint = args.adjoint, conjugates = adjoint == bool(args.lu.conjugated);
    const auto h = [&](int i, int k) {
      const T x = adjoint ? shared.lu.at[i][k] : shared.lu.at[k][i];
      return conjugates ? conj(x) : x;
    };
#pragma unroll 1
    for (int c = 0; c < l; ++c) {
      T v[N], sums[N];
      each_row([&](int s, int i) {
        const int row = adjoint ? order[s] : i;
        shared.x[c][i] = args.x.matrix(b).read_where(i < n, row, c);
        v[s] = args.x_bar.matrix(b).read_where(i < n, row, c);
        sums[s] = adjoint ? shared.x[c][i] : T(0);
      });
      sync_warp();  // publishes x
      substitute(v, n, false, !adjoint, h);
      each_row([&](int s, int i) { shared.z[c][i] = v[s]; });
      substitute(v, n, true, adjoint, h);
#pragma unroll 4
      for (int k = n - 1; k >= 0; --k) {
        each_row([&](int s, int i) {
          if (k >= i + adjoint) sums[s] = multiply_add(conj(h(k, i)), shared.x[c][k], sums[s]);
        });
      }
      each_row([&](int s, int i) {
        shared.y[c][i] = sums[s], shared.w[c][i] = v[s];
        write_if(i < n, &args.b_bar.matrix(b).at(adjoint ? i : order[s], c),
                 valid ? v[s] : not_a_number<T>());
      });
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Index b = block_index();
    const int n = args.n, l = args.l, warp = thread_index() / 32;
    const bool adjoint = args.adjoint;
    Mover<T, B, B, 1, threads>{1, n, n}.fetch(args.lu.matrix(b),
                                              [&](int) -> auto& { return shared.lu; });
    int order[N] = {};
    if (warp == 0) {
      const bool valid = read_order(args, shared, order);
      if (thread_index() == 0) shared.valid = valid;
    }
    await_copies<0>();
    sync_block();  // publishes the factors and the verdict
    const bool valid = shared.valid;
    if (warp == 0) solve(args, shared, order, valid);
    sync_block();  // publishes the columns
#pragma unroll 2
    for (int i = warp; i < n; i += Warps) {
      each_row([&](int, int j) {
        auto& left = i > j ? (adjoint ? shared.x : shared.w) : (adjoint ? shared.y : shared.z);
        auto& right = i > j ? (adjoint ? shared.z : shared.y) : (adjoint ? shared.w : shared.x);
        T sum = T(0);
#pragma unroll 1
        for (int c = 0; c < l; ++c) sum = multiply_add(-left[c][i], conj(right[c][j]), sum);
        write_if(j < n, &args.lu_bar.matrix(b).at(i, j), valid ? sum : not_a_number<T>());
      });
    }
  }
};

// y = triu(t) v, with ones on the diagonal if `unit`. A warp takes one entry of y.
//
// In    t  (n, n), v  (n, l)
// Out   y  (n, l)
template <typename T>
struct UpperTimes {
  static constexpr int threads = 256, min_blocks = 1, warps = threads / 32, depth = 4;
  struct Args {
    View<T> t, v, y;
    Index n, l, bands, unit;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const unsigned b = block_index() / unsigned(args.bands);
    const int n = args.n, lane = thread_index() % 32;
    const int i = (block_index() - b * args.bands) * warps + thread_index() / 32;
    if (i >= n) return;
    const View<T> t = args.t.matrix(b), v = args.v.matrix(b);
#pragma unroll 1
    for (int c = 0; c < args.l; ++c) {
      T sum = args.unit && lane == 0 ? v.read(i, c) : T(0);
#pragma unroll 2
      for (int first = i + args.unit + lane; first < n; first += 32 * depth) {
        T part = T(0);
#pragma unroll
        for (int d = 0; d < depth; ++d) {
          const int k = first + 32 * d;
          part = multiply_add(t.read_where(k < n, i, k), v.read_where(k < n, k, c), part);
        }
        sum = sum + part;
      }
#pragma unroll
      for (int mask = 1; mask < 32; mask *= 2) sum = sum + shuffle_xor(sum, mask);
      if (lane == 0) args.y.matrix(b).at(i, c) = sum;
    }
  }
};

// A rule of common/map.cuh: -left right^H, from one pair of n x l factors below the diagonal and
// from another elsewhere.
template <typename T>
struct SplitOuter {
  static constexpr int repeats = 8;
  View<T> lower_left, lower_right, upper_left, upper_right;
  Index l;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    const auto term = [&](const View<T>& left, const View<T>& right, int c) {
      return left.matrix(b).at(i, c) * conj(right.matrix(b).at(j, c));
    };
    T sum = T(0);
#pragma unroll 1
    for (int c = 0; c < l; ++c) {
      sum = sum - (i > j ? term(lower_left, lower_right, c) : term(upper_left, upper_right, c));
    }
    return sum;
  }
};
