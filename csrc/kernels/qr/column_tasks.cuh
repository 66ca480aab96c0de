// Kernels in which a warp serves one column of a matrix in global memory, of any size: the steps
// of pivoting above the size of a block, and what least squares needs between its factorisations.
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

// Divides each column by its norm, and leaves a zero one as it is. Starts `order`, if given.
template <typename T>
struct Normalise {
  using R = Real<T>;
  View<T> from, to, norms;
  Indices order;
  DEVICE void operator()(Index b, Index j, Walk walk) const {
    const View<T> x = from.matrix(b);
    R largest = 0, squares = 0;
    walk.each(0, [&](Index i) { largest = fmax(largest, largest_part(x.at(i, j))); });
    const int e = scaling_exponent(Walk::all<Largest>(largest), 0);
    const R scale = power_of_two<R>(e);
    walk.each(0, [&](Index i) { squares = add_square(x.at(i, j) * scale, squares); });
    const R norm = root(Walk::all<Add>(squares)), inverse = norm == 0 ? R(0) : 1 / norm;
    walk.each(0, [&](Index i) { to.matrix(b).at(i, j) = x.read(i, j) * scale * inverse; });
    if (walk.lane == 0) {
      norms.matrix(b).at(0, j) = T(norm * power_of_two<R>(-e));
      if (order) order.write(b, j, j);
    }
  }
};

// Brings the first largest of sizes[step:] to place `step` of the order. One warp a matrix.
template <typename T>
struct ChoosePivot {
  View<T> sizes;
  Indices order;
  Index step;
  DEVICE void operator()(Index b, Index, Walk walk) const {
    Candidate<Real<T>> best{-1, int(step)};
    walk.each(step, [&](Index j) { best.offer(real(sizes.matrix(b).at(0, j)), int(j)); });
    const int place = best.template among<32>();
    if (walk.lane == 0) {
      const Index chosen = order.read(b, place);
      order.write(b, place, order.read(b, step));
      order.write(b, step, chosen);
    }
  }
};

// Applies the reflector of the column at place `step` to a later one, and writes the size of what
// is left of that. The columns of `a` stay where they are, and began as unit vectors.
template <typename T>
struct Deflate {
  using R = Real<T>;
  View<T> a, norms;
  Indices order;
  View<T> sizes;
  Index step;
  DEVICE void operator()(Index b, Index later, Walk walk) const {
    const Index place = step + 1 + later, column = order.read(b, place);
    const View<T> x = a.matrix(b).from(0, order.read(b, step)), y = a.matrix(b).from(0, column);
    R tail = 0, left = 0;
    T dot = T(0);
    walk.each(step + 1, [&](Index i) {
      tail = add_square(x.at(i, 0), tail);
      dot = multiply_add(conj(x.at(i, 0)), y.at(i, 0), dot);
    });
    const Reflector<T> h(x.at(step, 0), Walk::all<Add>(tail));
    const T weight =
        conj(h.tau) * multiply_add(conj(h.inverse), Walk::all<Add>(dot), y.at(step, 0));
    walk.each(step + 1, [&](Index i) {
      y.at(i, 0) = multiply_add(x.at(i, 0) * h.inverse, -weight, y.at(i, 0));
      left = add_square(y.at(i, 0), left);
    });
    const R size = root(Walk::all<Add>(left)) * real(norms.matrix(b).at(0, column));
    if (walk.lane == 0) sizes.matrix(b).at(0, place) = T(size);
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
