// Products of pivots, which may lie far outside the range of floats.
#pragma once

#include "elimination.h"

namespace {

// The number mantissa 2^exponent.
template <typename N>
struct Scaled {
  using R = typename N::Real;
  using Bits = typename N::Bits;
  N mantissa;
  Bits exponent{};

  // The determinant, or the product of all its factors but that pivot.
  explicit Scaled(const Factors<N>& f, Index skipped = -1) : mantissa(N::make(f.sign)) {
    for (Index j = 0; j < f.lu.rows; ++j) {
      if (j != skipped) mantissa = near_one(mantissa * near_one(f.lu(j, j)));
    }
    mantissa = mantissa + N{};  // a zero loses its sign
  }

  // Replaces each entry by its product with this number.
  void multiply(const Matrix<N>& a) const {
    constexpr int most = Format<R>::bias - 1;
    typename N::Reals steps[3];  // which span all the floats
    Bits left = exponent;
    for (auto& step : steps) {
      const Bits e = larger(smaller(left, most), -most);
      step = N::power_of_two(e), left = left - e;
    }
    a.each([&](Index, Index, N& x) { x = x * mantissa * steps[0] * steps[1] * steps[2]; });
  }

  N sign() const { return mantissa / one_if_zero(N::make(mantissa.magnitude())).re(); }

  // Of the magnitude, in the first `count` lanes. Near 1, a sum of two logarithms would cancel.
  void logarithms(R* out, Index step, Index count) const {
    constexpr int width = N::Reals::width;
    const Bits near = larger(smaller(exponent, 64), -64), far = exponent - near;
    const typename N::Reals size = mantissa.magnitude() * N::power_of_two(near);
    for (int l = 0; l < count; ++l) {
      const double rest = far.at[l / width][l % width] * 0.6931471805599453;
      out[l * step] = __builtin_log(size.at[l / width][l % width]) + rest;
    }
  }

 private:
  // Moves a power of two from `x` to the exponent.
  N near_one(N x) {
    const Bits e = N::scaling_exponent(x.largest_part(), 0);
    exponent = exponent - e;
    return x * N::power_of_two(e);
  }
};

}  // namespace
