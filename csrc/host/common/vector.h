// SIMD vectors, of one register or of several that move in step.
//
// The CPU kernels are compiled once for each instruction set, with LANE_BYTES its width (0 for one
// lane). They keep to an unnamed namespace and call no library function, so that the linker cannot
// pick one instruction set's copy of a function for another's.
#pragma once

#include <cstdint>

// A function with everything inlined but other routines. Left to itself, the compiler spends its
// budget for growth and then calls even a vector sum.
#ifdef __SANITIZE_ADDRESS__  // instrumenting so much inlined code takes many minutes
#define DIFFQR_ROUTINE [[gnu::noinline]]
#else
#define DIFFQR_ROUTINE [[gnu::noinline, gnu::flatten]]
#endif

namespace {

template <typename T, int Registers>
struct Vector {
  static constexpr int bytes = LANE_BYTES ? LANE_BYTES : sizeof(T), width = bytes / sizeof(T);
  typedef T Register __attribute__((vector_size(bytes)));

  Register at[Registers];

  Vector() = default;
  Vector(T x) {
    for (Register& r : at) r = x - Register{};  // a sum would lose the sign of a zero
  }

  // The vector whose registers are f(0), f(1), ..., with their bits unchanged.
  template <typename F>
  [[gnu::always_inline]] static Vector from(F f) {
    Vector v;
#pragma GCC unroll 4
    for (int r = 0; r < Registers; ++r) v.at[r] = (Register)f(r);
    return v;
  }
  template <typename U>
  static Vector from_bits(Vector<U, Registers> x) {
    return from([&](int r) { return x.at[r]; });
  }

  // The same value, loaded once. GCC would else read it from memory at each use.
  [[gnu::always_inline]] Vector in_registers() const {
    return from([&](int r) {
      Register x = at[r];
#ifdef __AVX__
      asm("" : "+v"(x));
#endif
      return x;
    });
  }

  friend Vector operator-(Vector a) {
    return from([&](int r) { return -a.at[r]; });
  }
#define DIFFQR_BINARY(op)                                   \
  friend Vector operator op(Vector a, Vector b) {           \
    return from([&](int r) { return a.at[r] op b.at[r]; }); \
  }
  DIFFQR_BINARY(+)
  DIFFQR_BINARY(-)
  DIFFQR_BINARY(*)
  DIFFQR_BINARY(/)
  DIFFQR_BINARY(&)
  DIFFQR_BINARY(|)
#undef DIFFQR_BINARY
  Vector operator<<(int n) const {
    return from([&](int r) { return at[r] << n; });
  }
  Vector operator>>(int n) const {
    return from([&](int r) { return at[r] >> n; });
  }

  struct Mask {
    decltype(Register{} < Register{}) at[Registers];
  };
  friend Mask operator<(Vector a, Vector b) {
    Mask mask;
    for (int r = 0; r < Registers; ++r) mask.at[r] = a.at[r] < b.at[r];
    return mask;
  }
  friend Mask operator<=(Vector a, Vector b) {
    Mask mask;
    for (int r = 0; r < Registers; ++r) mask.at[r] = a.at[r] <= b.at[r];
    return mask;
  }
  friend Vector select(Mask mask, Vector a, Vector b) {
    return from([&](int r) { return mask.at[r] ? a.at[r] : b.at[r]; });
  }
  friend Vector larger(Vector a, Vector b) {
    return from([&](int r) { return a.at[r] < b.at[r] ? b.at[r] : a.at[r]; });
  }
  friend Vector smaller(Vector a, Vector b) {
    return from([&](int r) { return a.at[r] < b.at[r] ? a.at[r] : b.at[r]; });
  }
  friend Vector square_root(Vector x) {
    return from([&](int r) {
      Register roots = x.at[r];
      for (int l = 0; l < width; ++l) {
        roots[l] = sizeof(T) == 4 ? __builtin_sqrtf(roots[l]) : __builtin_sqrt(roots[l]);
      }
      return roots;
    });
  }
};

}  // namespace
