// Numbers that hold one matrix's entry in each SIMD lane, and matrices of them.
//
// This is compiled once for each instruction set, with LANE_BYTES its width (0 for one lane). It
// keeps to an unnamed namespace and calls no library function, so that the linker cannot pick one
// instruction set's copy of a function for another's. No arithmetic crosses lanes.
#pragma once

#include <utility>

#include "host.h"

namespace {

using Index = int64_t;

template <typename R>
struct Format;
template <>
struct Format<float> {
  using Bits = int32_t;
  static constexpr int mantissa = 23, bias = 127;
};
template <>
struct Format<double> {
  using Bits = int64_t;
  static constexpr int mantissa = 52, bias = 1023;
};

inline float root(float x) { return __builtin_sqrtf(x); }
inline double root(double x) { return __builtin_sqrt(x); }

template <typename R, bool Complex>
struct Number {
  static constexpr int bytes = LANE_BYTES ? LANE_BYTES : sizeof(R);
  static constexpr int lanes = bytes / sizeof(R), parts = Complex ? 2 : 1;
  using Real = R;
  typedef R Reals __attribute__((vector_size(bytes)));
  typedef typename Format<R>::Bits Bits __attribute__((vector_size(bytes)));  // also for masks

  Reals part[parts];

  static Number make(Reals re, Reals im = Reals{}) {
    if constexpr (Complex) {
      return {{re, im}};
    } else {
      return {{re}};
    }
  }
  static Reals all(R x) { return Reals{} + x; }
  static Number constant(R x) { return make(all(x)); }
  Reals re() const { return part[0]; }
  Reals im() const { return Complex ? part[parts - 1] : Reals{}; }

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
  Number zero_where(Bits mask) const { return make(mask ? Reals{} : re(), mask ? Reals{} : im()); }

  static Reals larger(Reals a, Reals b) { return a < b ? b : a; }
  static Reals absolute(Reals x) { return Reals(Bits(x) & ~Bits(-Reals{})); }
  static Reals with_sign_of(Reals size, Reals x) {
    return Reals(Bits(size) | (Bits(x) & Bits(-Reals{})));
  }
  static Reals square_root(Reals x) {
    for (int l = 0; l < lanes; ++l) x[l] = root(x[l]);
    return x;
  }
  static Reals power_of_two(Bits e) { return Reals((e + Format<R>::bias) << Format<R>::mantissa); }
  // The e that brings 2^e x nearest to 2^target while 2^e and 2^-e stay normal; x >= 0.
  static Bits scaling_exponent(Reals x, int target) {
    constexpr int most = Format<R>::bias - 1;
    const Bits e = target + Format<R>::bias - (Bits(absolute(x)) >> Format<R>::mantissa);
    return e > most ? Bits{} + most : e < -most ? Bits{} - most : e;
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

// A stack of strided matrices in the caller's memory, as the planner passes it.
struct View {
  void* data;                    // null for an absent operand
  Index batch, piece, row, col;  // strides in elements; the host has no use for pieces
  Index conjugated;
};

// A matrix of Numbers in scratch memory.
template <typename N>
struct Matrix {
  N* data;
  Index rows, columns, down, across;

  N& operator()(Index i, Index j) const { return data[i * down + j * across]; }
  Matrix transposed() const { return {data, columns, rows, across, down}; }
  Matrix leading(Index m, Index n) const { return {data, m, n, down, across}; }
  template <typename F>
  void each(F&& f) const {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) f(i, j, (*this)(i, j));
    }
  }
};

// The matrices that share the lanes, and the scratch memory to work on them in.
template <typename N>
class Group {
  using R = typename N::Real;
  using Reals = typename N::Reals;
  // A vector in the caller's memory. memcpy would move it in halves, which stalls the next read.
  typedef R Unaligned __attribute__((vector_size(N::bytes), aligned(sizeof(R)), may_alias));

 public:
  Group(Index index, Index batch, void* scratch)
      : first_(index * N::lanes),
        count_(batch - first_ < N::lanes ? batch - first_ : N::lanes),
        free_(static_cast<N*>(scratch)) {}

  // An odd pitch keeps a row's entries out of each other's cache sets.
  static Index size(Index m, Index n) { return (m | 1) * n; }
  Matrix<N> take(Index m, Index n) {
    free_ += size(m, n);
    return {free_ - size(m, n), m, n, 1, m | 1};
  }

  Matrix<N> load(const View& view, Index m, Index n) {
    const Matrix<N> to = take(m, n);
    const Index step = view.batch * N::parts;
    if (count_ == N::lanes && is_dense(view, m, n)) {
      each_square(view, to, [&](R* first, Reals* const(&entries)[N::lanes]) {
        Reals square[N::lanes];
        for (int l = 0; l < N::lanes; ++l) {
          square[l] = *reinterpret_cast<const Unaligned*>(first + l * step);
        }
        transpose(square);
        for (int e = 0; e < N::lanes; ++e) *entries[e] = square[e];
      });
    } else {
      // Spare lanes repeat the last matrix, so they compute nothing stranger than it does.
      Index start[N::lanes];
      for (int l = 0; l < N::lanes; ++l) start[l] = (first_ + (l < count_ ? l : count_ - 1)) * step;
      to.each([&](Index i, Index j, N& x) {
        const R* from = entry(view, i, j);
        for (int p = 0; p < N::parts; ++p) {
          for (int l = 0; l < N::lanes; ++l)
            reinterpret_cast<R*>(&x.part[p])[l] = from[start[l] + p];
        }
      });
    }
    if (view.conjugated) to.each([](Index, Index, N& x) { x = x.conj(); });
    return to;
  }

  void store(const View& view, const Matrix<N>& from) const {
    const Index step = view.batch * N::parts;
    if (count_ == N::lanes && is_dense(view, from.rows, from.columns)) {
      return each_square(view, from, [&](R* first, Reals* const(&entries)[N::lanes]) {
        Reals square[N::lanes];
        for (int e = 0; e < N::lanes; ++e) square[e] = *entries[e];
        transpose(square);
        for (int l = 0; l < N::lanes; ++l) {
          *reinterpret_cast<Unaligned*>(first + l * step) = square[l];
        }
      });
    }
    for (int l = 0; l < count_; ++l) {
      const Index start = (first_ + l) * step;
      from.each([&](Index i, Index j, const N& x) {
        for (int p = 0; p < N::parts; ++p) entry(view, i, j)[start + p] = x.part[p][l];
      });
    }
  }

 private:
  // Whether each matrix is one row-major run that fills a vector at least.
  static bool is_dense(const View& view, Index m, Index n) {
    return N::lanes > 1 && view.col == 1 && view.row == n && m * n * N::parts >= N::lanes;
  }

  // Cuts that run into vectors, the last overlapping the one before. Calls f(first, entries) for
  // each, with its address in the group's first matrix and the places of its reals in `matrix`.
  template <typename F>
  void each_square(const View view, const Matrix<N> matrix, F&& f) const {
    R* const base = entry(view, 0, 0) + first_ * view.batch * N::parts;
    const Index size = matrix.rows * matrix.columns;
    constexpr int width = N::lanes > N::parts ? N::lanes / N::parts : 1;
    // An integer, since it may point past the array.
    uintptr_t ahead = reinterpret_cast<uintptr_t>(base) + view.batch * N::parts * N::bytes;
    Index i = 0, j = 0;
    for (Index done = 0; done < size; done += width) {
      if (done + width > size)
        done = size - width, i = done / matrix.columns, j = done % matrix.columns;
      Reals* entries[N::lanes];
      for (int e = 0; e < N::lanes; ++e) {
        entries[e] = &matrix(i, j).part[e % N::parts];
        if (e % N::parts == N::parts - 1 && ++j == matrix.columns) j = 0, ++i;
      }
      f(base + done * N::parts, entries);
      // The next group's memory arrives, in order, while this group is worked on.
      for (int l = 0; l < N::lanes; ++l, ahead += N::bytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      }
    }
  }

  // Shuffles are cheapest within 16 bytes, so squares of that size go first and then their places.
  [[gnu::always_inline]] static void transpose(Reals (&rows)[N::lanes]) {
    constexpr int block = N::bytes < 16 ? 1 : 16 / sizeof(R);
    transpose_units<1, block>(rows);
    transpose_units<block, N::lanes>(rows);
  }
  // Transposes each Span x Span square, taking Unit lanes for one entry and every Unit-th row
  // together. Interleaving the first half of n rows with the second, log2(n) times over, does that.
  template <int Unit, int Span>
  [[gnu::always_inline]] static void transpose_units(Reals (&rows)[N::lanes]) {
#pragma GCC unroll 4
    for (int round = Unit; round < Span; round *= 2) {
      Reals mixed[N::lanes];
#pragma GCC unroll 16
      for (int r = 0; r < N::lanes; ++r) {
        const int unit = r % Span / Unit, from = r - (unit - unit / 2) * Unit;
        const Reals a = rows[from], b = rows[from + Span / 2];
        mixed[r] = unit % 2 ? interleave<Unit, Span, Span / 2>(a, b, Lanes())
                            : interleave<Unit, Span, 0>(a, b, Lanes());
      }
#pragma GCC unroll 16
      for (int r = 0; r < N::lanes; ++r) rows[r] = mixed[r];
    }
  }
  // Where a lane comes from when units of a and b take turns, from lane `first` of each span.
  static constexpr int source(int lane, int unit, int span, int first) {
    const int place = lane % span / unit;
    return lane - (place - place / 2) * unit + first + place % 2 * N::lanes;
  }
  using Lanes = std::make_integer_sequence<int, N::lanes>;
  template <int Unit, int Span, int First, int... L>
  static Reals interleave(Reals a, Reals b, std::integer_sequence<int, L...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, source(L, Unit, Span, First)...);
#else
    return __builtin_shuffle(a, b, typename N::Bits{source(L, Unit, Span, First)...});
#endif
  }

  static R* entry(const View& view, Index i, Index j) {
    return static_cast<R*>(view.data) + (i * view.row + j * view.col) * N::parts;
  }

  const Index first_, count_;
  N* free_;
};

constexpr Index kLongestSum = 32;  // terms that one chain of additions may take

template <bool Conjugate, typename N>
N long_dot(const N* x, Index x_step, const N* y, Index y_step, Index n);

// The sum of conj(x[i]) y[i], or of x[i] y[i], over n terms. Four chains hide the latency.
template <bool Conjugate, typename N>
[[gnu::always_inline]] inline N dot(const N* x, Index x_step, const N* y, Index y_step, Index n) {
  if (n > 64) return long_dot<Conjugate>(x, x_step, y, y_step, n);
  N a{}, b{}, c{}, d{};
  const auto term = [&](Index i) {
    return (Conjugate ? x[i * x_step].conj() : x[i * x_step]) * y[i * y_step];
  };
  Index i = 0;
  for (; i + 4 <= n; i += 4) {
    a = a + term(i), b = b + term(i + 1), c = c + term(i + 2), d = d + term(i + 3);
  }
  for (; i < n; ++i) a = a + term(i);
  return (a + b) + (c + d);
}

// Halving a long sum keeps its rounding from growing with n.
template <bool Conjugate, typename N>
[[gnu::noinline]] N long_dot(const N* x, Index x_step, const N* y, Index y_step, Index n) {
  const Index half = n / 2;
  return dot<Conjugate>(x, x_step, y, y_step, half) +
         dot<Conjugate>(x + half * x_step, x_step, y + half * y_step, y_step, n - half);
}

}  // namespace
