// A float as the sum of two TF32 numbers, so that three tensor-core products make one of floats.
#pragma once
#include "../common/scalar.cuh"

template <typename T>
constexpr bool is_split = sizeof(Real<T>) == 4;

// TF32 has 13 bits fewer, at the bottom of its range too. Scaled up by as much, the smallest float
// loses nothing. In return, operands and sums from 2^102 on give inf or NaN, as inf itself does.
constexpr float kSplitScale = 0x1p13f;

// What a sum of products of parts must be multiplied by.
template <typename T>
constexpr Real<T> unsplit_scale = is_split<T> ? 1 / (kSplitScale * kSplitScale) : 1;

// Veltkamp's splitting: `high` is the scaled x rounded to 11 bits, and TF32 holds `low` but for
// one.
DEVICE void split(float x, float& high, float& low) {
  constexpr float shifted = kSplitScale * 0x1p13f;
  high = fma(x, -shifted, x * (shifted + kSplitScale));
  low = fma(x, kSplitScale, -high);
}
