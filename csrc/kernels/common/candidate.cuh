// Norms of columns, and the choice of the largest as a pivot.
#pragma once
#include "scalar.cuh"

// |x|^2 + sum
template <typename T>
DEVICE Real<T> add_square(T x, Real<T> sum) {
  if constexpr (is_complex<T>) sum = fma(x.im, x.im, sum);
  return fma(real(x), real(x), sum);
}

// The square root of a finite x, with a subnormal one taken for zero.
template <typename R>
DEVICE R root(R x) {
  return x < power_of_two<R>(1 - Format<R>::bias) ? R(0) : Root<R>(x).value;
}

// The largest size offered so far, and the first place that has it. NaN never wins.
template <typename R>
struct Candidate {
  R size;
  int place;

  DEVICE void offer(R other, int where) {
    place = other > size || (other == size && where < place) ? where : place;
    size = fmax(size, other);
  }
  // The first place with the largest size in this thread's group of lanes. R must hold it exactly.
  template <int Lanes>
  DEVICE int among() {
#pragma unroll
    for (int mask = 1; mask < Lanes; mask *= 2) {
      offer(shuffle_xor(size, mask), int(shuffle_xor(R(place), mask)));
    }
    return place;
  }
};
