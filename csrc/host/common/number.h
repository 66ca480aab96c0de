// Real or complex numbers that hold one matrix's entry in each SIMD lane.
// No arithmetic crosses lanes.
#pragma once

#include "vector.h"

namespace {

template <typename R>
struct Format;
template <>
struct Format<float> {
  using Bits = int32_t;
  static constexpr int mantissa = 23, bias = 127;
  static constexpr Bits all_but_sign = INT32_MAX;
};
template <>
struct Format<double> {
  using Bits = int64_t;
  static constexpr int mantissa = 52, bias = 1023;
  static constexpr Bits all_but_sign = INT64_MAX;
};

template <typename R, bool Complex, int Registers = 1>
struct Number {
  using Real = R;
  using Reals = Vector<R, Registers>;
  using Bits = Vector<typename Format<R>::Bits, Registers>;
  using Mask = typename Reals::Mask;
  static constexpr int registers = Registers, lanes = Registers * Reals::width;
  static constexpr int parts = Complex ? 2 : 1;

  Reals part[parts];

  static Number make(Reals re, Reals im = Reals{}) {
    if constexpr (Complex) {
      return {{re, im}};
    } else {
      return {{re}};
    }
  }
  Reals re() const { return part[0]; }
  Reals im() const { return Complex ? part[parts - 1] : Reals{}; }

  Number in_registers() const { return make(re().in_registers(), im().in_registers()); }
  Number conj() const { return make(re(), -im()); }
  Number operator-() const { return make(-re(), -im()); }
  Number operator+(Number b) const { return make(re() + b.re(), im() + b.im()); }
  Number operator-(Number b) const { return make(re() - b.re(), im() - b.im()); }
  Number operator*(Reals b) const { return make(re() * b, im() * b); }
  Number operator/(Reals b) const { return make(re() / b, im() / b); }
  Number operator*(Number b) const {
    if constexpr (!Complex) return *this * b.re();
    return make(re() * b.re() - im() * b.im(), re() * b.im() + im() * b.re());
  }
  Number zero_where(Mask mask) const { return make(select(mask, 0, re()), select(mask, 0, im())); }

  static Bits bits(Reals x) { return Bits::from_bits(x); }
  static Reals absolute(Reals x) { return Reals::from_bits(bits(x) & Format<R>::all_but_sign); }
  static Reals with_sign_of(Reals size, Reals x) {
    return Reals::from_bits(bits(size) | (bits(x) & ~Format<R>::all_but_sign));
  }
  static Reals power_of_two(Bits e) {
    return Reals::from_bits((e + Format<R>::bias) << Format<R>::mantissa);
  }
  // The e that brings 2^e x nearest to 2^target while 2^e and 2^-e stay normal; x >= 0.
  static Bits scaling_exponent(Reals x, int target) {
    constexpr int most = Format<R>::bias - 1;
    const Bits e = target + Format<R>::bias - (bits(absolute(x)) >> Format<R>::mantissa);
    return larger(smaller(e, most), -most);
  }

  Reals largest_part() const {
    return Complex ? larger(absolute(re()), absolute(im())) : absolute(re());
  }
  Reals squared() const { return Complex ? re() * re() + im() * im() : re() * re(); }
  Reals magnitude() const {
    if constexpr (!Complex) return absolute(re());
    const Bits e = scaling_exponent(largest_part(), 0);
    return square_root((*this * power_of_two(e)).squared()) * power_of_two(-e);
  }
  Number reciprocal() const {
    if constexpr (!Complex) return make(1 / re());
    const Reals scale = power_of_two(scaling_exponent(largest_part(), 0));
    const Number scaled = *this * scale;
    return scaled.conj() / scaled.squared() * scale;
  }
};

}  // namespace
