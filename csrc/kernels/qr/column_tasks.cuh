// Kernels in which a warp serves one column of a matrix in global memory, of any size: what
// pivoting and least squares need between their factorisations.
// Sums run in a fixed order.
#pragma once
#include "../common/candidate.cuh"
#include "householder.cuh"

// A warp that walks down `length` entries.
struct Walk {
  int lane;
  Index length;

  template <typename F>
  DEVICE void each(Index first, F&& f) const {
    for (Index i = first + lane; i < length; i += 32) f(i);
  }
  template <typename Op, typename T>
  MEMBER T all(T x) {
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) x = Op::apply(x, shuffle_xor(x, mask));
    return x;
  }
};

// Calls task(matrix, j, walk) for each j < n.
template <typename Task>
struct EachColumn {
  static constexpr int threads = 128, min_blocks = 1;
  struct Args {
    Index count, n, length;  // warps in all and for each matrix, and the length of a walk
    Task task;
  };
  struct Shared {};

  MEMBER void run(const Args& args, Shared&) {
    const Index warp = Index(block_index()) * (threads / 32) + thread_index() / 32;
    if (warp < args.count) {
      args.task(warp / args.n, warp % args.n, Walk{thread_index() % 32, args.length});
    }
  }
};

// Finds each column's norm. `to`, if given, gets the column over it, or a zero one as it is.
template <typename T>
struct Normalise {
  using R = Real<T>;
  View<T> from, to, norms;
  DEVICE void operator()(Index b, Index j, Walk walk) const {
    const View<T> x = from.matrix(b);
    R largest = 0, squares = 0;
    walk.each(0, [&](Index i) { largest = fmax(largest, largest_part(x.at(i, j))); });
    const int e = scaling_exponent(Walk::all<Largest>(largest), 0);
    const R scale = power_of_two<R>(e);
    walk.each(0, [&](Index i) { squares = add_square(x.at(i, j) * scale, squares); });
    const R norm = root(Walk::all<Add>(squares)), inverse = norm == 0 ? R(0) : 1 / norm;
    if (to) walk.each(0, [&](Index i) { to.matrix(b).at(i, j) = x.read(i, j) * scale * inverse; });
    if (walk.lane == 0) norms.matrix(b).at(0, j) = T(norm * power_of_two<R>(-e));
  }
};

// to[:, j] = from[:, order[j]], or the inverse of that. A warp takes a piece of a column.
template <typename T>
struct Permute {
  View<T> from, to;
  Indices order;
  Index inverse, n;
  Extent m;
  DEVICE void operator()(Index b, Index task, Walk walk) const {
    const Index j = task % n, piece = task / n, other = order.read(b, j);
    const View<T> x = from.matrix(b, piece), y = to.matrix(b, piece);
    walk.length = m.of(piece);
    walk.each(0, [&](Index i) { y.at(i, inverse ? other : j) = x.read(i, inverse ? j : other); });
  }
};

// The squared norm of each piece of each column.
template <typename T>
struct Squares {
  View<T> from;
  View<Real<T>> to;
  Index n;
  Extent m;
  DEVICE void operator()(Index b, Index task, Walk walk) const {
    const Index j = task % n, piece = task / n;
    Real<T> sum = 0;
    walk.length = m.of(piece);
    walk.each(0, [&](Index i) { sum = add_square(from.matrix(b, piece).at(i, j), sum); });
    sum = Walk::all<Add>(sum);
    if (walk.lane == 0) to.matrix(b, piece).at(0, j) = sum;
  }
};

// Counts the pivots of r above rtol times the first, or all if there is no `inverse`. That gets
// their reciprocals, and zeros for the others. One warp a matrix; `rank` is optional.
template <typename T>
struct Rank {
  using R = Real<T>;
  View<T> r, inverse;
  Indices rank;
  double rtol;
  DEVICE void operator()(Index b, Index, Walk walk) const {
    R dropped = 0;
    walk.each(inverse ? 0 : walk.length, [&](Index j) {
      const R pivot = real(r.matrix(b).at(j, j));
      const bool dead = fabs(pivot) <= R(rtol) * fabs(real(r.matrix(b).at(0, 0)));
      inverse.matrix(b).at(0, j) = T(dead ? R(0) : 1 / pivot);
      dropped += dead;
    });
    dropped = Walk::all<Add>(dropped);
    if (rank && walk.lane == 0) rank.write(b, 0, walk.length - Index(dropped));
  }
};

// Turns R11^-1 [R11 R12] into [I K] D, in place: exact ones and zeros in the live columns, no
// entry of K as small as `noise`, and each column back at its own norm.
template <typename T>
struct Constraints {
  using R = Real<T>;
  View<T> s, inverse, norms;
  Indices order;
  double noise;
  DEVICE void operator()(Index b, Index j, Walk walk) const {
    const R norm = real(norms.matrix(b).at(0, order.read(b, j)));
    const bool live = j < walk.length && real(inverse.matrix(b).at(0, j)) != 0;
    walk.each(0, [&](Index i) {
      T& x = s.matrix(b).at(i, j);
      x = (live ? T(i == j ? 1 : 0) : magnitude(x) <= R(noise) ? T(0) : x) * norm;
    });
  }
};

// Whether a matrix's rank is plainly full; `diffqr/core/cuda/qr/full_rank.py` has the tests. If
// not, it also sets the batch's `doubt`. One warp a matrix, which walks along the k pivots.
template <typename T>
struct Judge {
  using R = Real<T>;
  View<T> inverse, lengths, norms;  // rows of k, k and n
  Indices plain, doubt;
  Index n;
  double bound, spread;
  DEVICE void operator()(Index b, Index, Walk walk) const {
    const bool wide = n > walk.length;
    R longest = 0, failures = 0, squares = 0;
    const Walk columns{walk.lane, n};
    const auto norm = [&](Index j) { return real(norms.matrix(b).at(0, j)); };
    columns.each(0, [&](Index j) { longest = fmax(longest, norm(j)); });
    longest = Walk::all<Largest>(longest);
    columns.each(0, [&](Index j) { failures += !(longest / norm(j) <= R(spread) || !wide); });
    walk.each(0, [&](Index j) {
      const R length = real(lengths.matrix(b).at(0, j)) * (wide ? longest : R(1)) * R(bound);
      failures += !(length < 1) || real(inverse.matrix(b).at(0, j)) == 0;
      squares = fma(length, length, squares);
    });
    failures = Walk::all<Add>(failures), squares = Walk::all<Add>(squares);
    const bool sure = failures == 0 && longest - longest == 0 && (!wide || squares * R(n) < 1);
    if (walk.lane == 0) plain.write(b, 0, sure);
    if (walk.lane == 0 && !sure) doubt.write(0, 0, 1);
  }
};

// For the matrices that are `plain`, writes the rank, and `from` with its rows over any `norms`.
template <typename T>
struct Settle {
  View<T> from, norms, to;
  Indices plain, rank;
  Index k;
  DEVICE void operator()(Index b, Index j, Walk walk) const {
    if (!plain.read(b, 0)) return;
    walk.each(0, [&](Index i) {
      const T x = from.matrix(b).at(i, j);
      const Real<T> norm = norms ? real(norms.matrix(b).at(0, i)) : 1;
      to.matrix(b).at(i, j) = from_parts<T>(real(x) / norm, imag(x) / norm);
    });
    if (j == 0 && walk.lane == 0) rank.write(b, 0, k);
  }
};
