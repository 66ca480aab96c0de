// Orders of rows in global memory, and the elementwise rules of LU for common/map.cuh.
#pragma once
#include "../common/map.cuh"
#include "determinant.cuh"
#include "growth.cuh"

// Checks an order from anywhere, and inverts it. A block takes one.
//
// In    order   (n), any integers
// Out   orders  (3, n): the order, its inverse and the identity; all -1 unless it is a permutation
struct CheckOrder {
  static constexpr int threads = 256, min_blocks = 1;
  struct Args {
    Indices order;
    View<int> orders;
    Index n;
  };
  struct Shared {
    Bid<float> room[threads / 32];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const View<int> out = args.orders.matrix(block_index());
    const auto each = [&](auto&& f) {
      for (int i = thread_index(); i < args.n; i += threads) {
        const Index index = args.order.read(block_index(), i);
        f(i, 0 <= index && index < args.n ? int(index) : -1);
      }
    };
    each([&](int i, int index) {
      if (index >= 0) out.at(1, index) = i;
    });
    sync_block();  // publishes the inverse, where one of any equal indices has won
    unsigned faults = 0;
    each([&](int i, int index) { faults |= index < 0 || out.at(1, index) != i; });
    faults = Bid<float>{faults, 0}.best_in_block(shared.room).size;
    each([&](int i, int index) {
      out.at(0, i) = faults ? -1 : index, out.at(2, i) = faults ? -1 : i;
      if (faults) out.at(1, i) = -1;
    });
  }
};

// The rows of a matrix, or of the identity, in an order. A negative index gives NaN.
// If `flipped`, it is the columns that are ordered.
template <typename T>
struct Reordered {
  static constexpr int repeats = 8;
  View<T> from;
  Indices order;
  Index flipped;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    const Index row = order.read(b, flipped ? j : i), column = flipped ? i : j;
    const T x = from.matrix(b).read_where(from && row >= 0, row, column);
    return row < 0 ? not_a_number<T>() : from ? x : T(row == column);
  }
};

// One matrix below the diagonal, and another from it on. An absent one is zero.
template <typename T>
struct Triangles {
  static constexpr int repeats = 8;
  View<T> lower, upper;
  DEVICE T operator()(Index b, Index i, Index j, const T&) const {
    const View<T>& from = i > j ? lower : upper;
    return from.matrix(b).read_where(bool(from), i, j);
  }
};

// An inverse times its determinant, whose `parts` are a mantissa and an exponent. An entry that is
// not finite turns a `verdict` of kSound into kGrown.
template <typename T>
struct TimesDeterminant {
  static constexpr int repeats = 8;
  View<T> parts;
  View<int> verdict;
  DEVICE T operator()(Index b, Index, Index, const T& x) const {
    int& own = verdict.matrix(b).at(0, 0);
    if (!is_finite(x) && own == kSound) own = kGrown;
    const Scaled<T> det{parts.matrix(b).at(0, 0), int(real(parts.matrix(b).at(0, 1)))};
    return (Scaled<T>::of(x) * det).value();
  }
};
