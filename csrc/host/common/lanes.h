// Matrices of Numbers, and their way from and to the caller's memory.
#pragma once

#include <utility>

#include "../host.h"
#include "number.h"
#include "prefetch.h"

namespace {

using Index = int64_t;

// A stack of strided matrices in the caller's memory, as the planner passes it.
struct View {
  void* data;                    // null for an absent operand
  Index batch, piece, row, col;  // strides in elements; the host has no use for pieces
  Index conjugated;
};

// A row of integers for each matrix: int64 if `wide`, else int32.
struct Indices {
  void* data;  // null for an absent operand
  Index batch, piece, row, col;
  Index wide;

  Index read(Index b, Index j) const {
    const Index at = b * batch + j * col;
    return wide ? static_cast<int64_t*>(data)[at] : static_cast<int32_t*>(data)[at];
  }
  void write(Index b, Index j, Index value) const {
    const Index at = b * batch + j * col;
    if (wide) {
      static_cast<int64_t*>(data)[at] = value;
    } else {
      static_cast<int32_t*>(data)[at] = value;
    }
  }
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
  using Register = typename Reals::Register;
  static constexpr int width = Reals::width;
  // A vector in the caller's memory. memcpy would move it in halves, which stalls the next read.
  typedef R Unaligned __attribute__((vector_size(Reals::bytes), aligned(sizeof(R)), may_alias));

 public:
  Group(Index index, Index batch, void* scratch)
      : first_(index * N::lanes),
        count_(batch - first_ < N::lanes ? batch - first_ : N::lanes),
        free_(static_cast<N*>(scratch)) {}

  Index first() const { return first_; }  // the matrix in lane 0
  Index count() const { return count_; }  // of the lanes that are not spare

  // An odd pitch keeps a row's entries out of each other's cache sets.
  static Index size(Index m, Index n) { return (m | 1) * n; }
  Matrix<N> take(Index m, Index n) {
    free_ += size(m, n);
    return {free_ - size(m, n), m, n, 1, m | 1};
  }

  // Queues a result's memory, to arrive before it is stored.
  void will_store(const View& view, Index m, Index n) { queue(view, m, n, first_); }

  // This also queues the next group's matrices.
  DIFFQR_ROUTINE Matrix<N> load(const View& view, Index m, Index n) {
    queue(view, m, n, first_ + N::lanes);
    const Matrix<N> to = take(m, n);
    const Index step = view.batch * N::parts;
    const auto read = [step](R* first, int r, Reals* const(&entries)[width]) {
      Register square[width];
      for (int l = 0; l < width; ++l) {
        square[l] = *reinterpret_cast<const Unaligned*>(first + l * step);
      }
      transpose(square);
      for (int e = 0; e < width; ++e) entries[e]->at[r] = square[e];
    };
    if (step == 0) {  // one matrix for all lanes
      to.each([&](Index i, Index j, N& x) {
        for (int p = 0; p < N::parts; ++p) x.part[p] = entry(view, i, j)[p];
      });
    } else if (!by_squares(view, to, read)) {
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

  DIFFQR_ROUTINE void store(const View& view, const Matrix<N>& from) {
    const Index step = view.batch * N::parts;
    const auto write = [&](R* first, int r, Reals* const(&entries)[width]) {
      if (r == 0) prefetch.advance();
      Register square[width];
      for (int e = 0; e < width; ++e) square[e] = entries[e]->at[r];
      transpose(square);
      for (int l = 0; l < width; ++l) *reinterpret_cast<Unaligned*>(first + l * step) = square[l];
    };
    if (by_squares(view, from, write)) return;
    if (count_ == N::lanes && from.rows * from.columns < width) {  // too few to loop over
      return from.each([&, view](Index i, Index j, const N& x) {
        R* to = entry(view, i, j) + first_ * step;
#pragma GCC unroll 8
        for (int l = 0; l < N::lanes; ++l, to += step) {
          for (int p = 0; p < N::parts; ++p) to[p] = reinterpret_cast<const R*>(&x.part[p])[l];
        }
      });
    }
    for (int l = 0; l < count_; ++l) {
      const Index start = (first_ + l) * step;
      from.each([&](Index i, Index j, const N& x) {
        for (int p = 0; p < N::parts; ++p)
          entry(view, i, j)[start + p] = x.part[p].at[l / width][l % width];
      });
    }
  }

  Prefetch<N> prefetch;

 private:
  void queue(const View& view, Index m, Index n, Index first) {
    if (!view.data || view.batch != m * n) return;  // the matrices are not back to back
    const uintptr_t offset = first * m * n * N::parts * sizeof(R);
    prefetch.add(reinterpret_cast<uintptr_t>(view.data) + offset, m * n);
  }

  // Calls `each_square` for each run of adjacent entries: the whole matrix, a row or a column.
  // Returns false if a lane is spare or the runs do not fill a vector.
  template <typename F>
  bool by_squares(View view, Matrix<N> matrix, F f) const {
    if (width == 1 || count_ < N::lanes) return false;
    if (view.col != 1) {
      if (view.row != 1) return false;
      view.row = view.col, view.col = 1, matrix = matrix.transposed();
    }
    const Index rows = view.row == matrix.columns ? matrix.rows : 1, step = view.batch * N::parts;
    if (rows * matrix.columns * N::parts < width) return false;
    for (Index i = 0; i < matrix.rows; i += rows) {
      const Matrix<N> run{&matrix(i, 0), rows, matrix.columns, matrix.down, matrix.across};
      each_square(entry(view, i, 0) + first_ * step, step, run, f);
    }
    return true;
  }

  // Cuts a run into vectors, the last overlapping the one before. Calls f(first, r, entries) for
  // each, with its address in register r's first matrix and the places of its reals in `run`.
  template <typename F>
  [[gnu::always_inline]] static void each_square(R* base, Index step, const Matrix<N> run, F f) {
    const Index size = run.rows * run.columns, turn = run.down - run.columns * run.across;
    constexpr int count = width > N::parts ? width / N::parts : 1;
    Index at = 0, left = run.columns;  // the next entry's place, and how many its row has left
    for (Index done = 0; done < size; done += count) {
      if (done + count > size) {
        done = size - count, left = run.columns - done % run.columns;
        at = &run(done / run.columns, done % run.columns) - run.data;
      }
      Reals* entries[width];
      for (int e = 0; e < width; ++e) {
        entries[e] = &run.data[at].part[e % N::parts];
        if (e % N::parts < N::parts - 1) continue;
        at += run.across;
        if (--left == 0) left = run.columns, at += turn;
      }
      for (int r = 0; r < N::registers; ++r)
        f(base + r * width * step + done * N::parts, r, entries);
    }
  }

  // Shuffles are cheapest within 16 bytes, so squares of that size go first and then their places.
  [[gnu::always_inline]] static void transpose(Register (&rows)[width]) {
    constexpr int block = Reals::bytes < 16 ? 1 : 16 / sizeof(R);
    transpose_units<1, block>(rows);
    transpose_units<block, width>(rows);
  }
  // Transposes each Span x Span square, taking Unit lanes for one entry and every Unit-th row
  // together. Interleaving the first half of n rows with the second, log2(n) times over, does that.
  template <int Unit, int Span>
  [[gnu::always_inline]] static void transpose_units(Register (&rows)[width]) {
#pragma GCC unroll 4
    for (int round = Unit; round < Span; round *= 2) {
      Register mixed[width];
#pragma GCC unroll 16
      for (int r = 0; r < width; ++r) {
        const int unit = r % Span / Unit, from = r - (unit - unit / 2) * Unit;
        const Register a = rows[from], b = rows[from + Span / 2];
        mixed[r] = unit % 2 ? interleave<Unit, Span, Span / 2>(a, b, Lanes())
                            : interleave<Unit, Span, 0>(a, b, Lanes());
      }
#pragma GCC unroll 16
      for (int r = 0; r < width; ++r) rows[r] = mixed[r];
    }
  }
  // Where a lane comes from when units of a and b take turns, from lane `first` of each span.
  static constexpr int source(int lane, int unit, int span, int first) {
    const int place = lane % span / unit;
    return lane - (place - place / 2) * unit + first + place % 2 * width;
  }
  using Lanes = std::make_integer_sequence<int, width>;
  template <int Unit, int Span, int First, int... L>
  static Register interleave(Register a, Register b, std::integer_sequence<int, L...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, source(L, Unit, Span, First)...);
#else
    return __builtin_shuffle(a, b, typename N::Bits::Register{source(L, Unit, Span, First)...});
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
DIFFQR_ROUTINE N long_dot(const N* x, Index x_step, const N* y, Index y_step, Index n) {
  const Index half = n / 2;
  return dot<Conjugate>(x, x_step, y, y_step, half) +
         dot<Conjugate>(x + half * x_step, x_step, y + half * y_step, y_step, n - half);
}

}  // namespace
