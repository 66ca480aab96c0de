// Permutations that differ from lane to lane. An index travels as the bits of a Number's real part.
#pragma once

#if LANE_BYTES > 16
#include <immintrin.h>
#endif

#include "../common/lanes.h"

namespace {

template <typename N>
N as_index(Index i) {
  return N::make(N::Reals::from_bits(typename N::Bits(i)));
}

// The integer in one lane of one part of a Number, which is an index or the bits of a real.
template <typename N>
class Lane {
 public:
  Lane(N& x, int lane, int part = 0)
      : place_(reinterpret_cast<char*>(&x.part[part]) + lane * sizeof(Word)) {}
  Index read() const {
    Word word;
    __builtin_memcpy(&word, place_, sizeof word);
    return word;
  }
  void write(Index value) const {
    const Word word = value;
    __builtin_memcpy(place_, &word, sizeof word);
  }

 private:
  using Word = typename Format<typename N::Real>::Bits;
  char* place_;
};

template <typename N>
typename N::Mask is_index(N x, Index i) {
  const typename N::Bits left = N::bits(x.re()), right(i);
  typename N::Mask mask;
  for (int r = 0; r < N::registers; ++r) mask.at[r] = left.at[r] == right.at[r];
  return mask;
}

template <typename N>
N choose(typename N::Mask mask, N a, N b) {
  return N::make(select(mask, a.re(), b.re()), select(mask, a.im(), b.im()));
}

template <typename Mask>
bool any(const Mask& mask) {
  auto all = mask.at[0];
  for (const auto& r : mask.at) all |= r;
#if LANE_BYTES == 64
  return _mm512_test_epi32_mask(__m512i(all), __m512i(all));
#elif LANE_BYTES == 32
  return _mm256_movemask_epi8(__m256i(all));
#else
  auto found = all[0];
  for (unsigned l = 1; l < sizeof all / sizeof found; ++l) found |= all[l];
  return found;
#endif
}

template <typename N>
void count_up(const Matrix<N>& order) {
  order.each([](Index i, Index, N& x) { x = as_index<N>(i); });
}

// Exchanges `Columns` entries of row j with those of each lane's row `other`, one of `rows`.
template <int Columns, typename N>
[[gnu::always_inline]] inline void exchange_entries(N* first, Index down, Index across, Index j,
                                                    N other, const Index* rows, int count) {
  N old[Columns], chosen[Columns];
  const auto each = [&](Index i, auto f) {
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) f(c, first[i * down + c * across]);
  };
  each(j, [&](int c, N& x) { old[c] = chosen[c] = x.in_registers(); });
  for (int r = 0; r < count; ++r) {
    each(rows[r], [&, here = is_index(other, rows[r])](int c, N& x) {
      const N low = x.in_registers();
      chosen[c] = choose(here, low, chosen[c]), x = choose(here, old[c], low);
    });
  }
  each(j, [&](int c, N& x) { x = chosen[c]; });
}

// Exchanges row j with each lane's row `other`, which is not above it, in `a` and in its `order`.
template <typename N>
[[gnu::always_inline]] inline void exchange_rows(const Matrix<N> a, const Matrix<N> order, Index j,
                                                 N other) {
  Index rows[N::lanes + 1];  // that some lane has chosen
  int count = 0;
  if constexpr (N::lanes == 1) {
    rows[count++] = Lane(other, 0).read();
  } else {
    const bool few = a.rows - j <= N::lanes / 2 + 1;  // so that nearly all are chosen
    for (Index i = j + 1; i < a.rows; ++i) rows[count] = i, count += few || any(is_index(other, i));
  }
  constexpr int chunk = 4 / N::parts;
  Index c = 0;
  for (; c + chunk <= a.columns; c += chunk) {
    exchange_entries<chunk>(&a(0, c), a.down, a.across, j, other, rows, count);
  }
  for (; c < a.columns; ++c) exchange_entries<1>(&a(0, c), a.down, 0, j, other, rows, count);
  exchange_entries<1>(order.data, order.down, 0, j, other, rows, count);
}

// to = from[order], or with `Inverse`, to[order] = from. The order is a column.
template <bool Inverse, typename N>
DIFFQR_ROUTINE void permute_rows(const Matrix<N> to, const Matrix<N> from, const Matrix<N> order) {
  for (Index i = 0; i < to.rows; ++i) {
    for (Index c = 0; c < to.columns; ++c) {
      for (int l = 0; l < N::lanes; ++l) {
        const Index other = Lane(order(i, 0), l).read();
        N &target = to(Inverse ? other : i, c), &source = from(Inverse ? i : other, c);
        for (int p = 0; p < N::parts; ++p) Lane(target, l, p).write(Lane(source, l, p).read());
      }
    }
  }
}

// Reads a column of indices. Lanes in which they are no permutation get the identity, and are
// returned. `marks` is scratch of the same shape.
template <typename N>
DIFFQR_ROUTINE typename N::Mask load_order(const Group<N>& group, const Indices from,
                                           const Matrix<N> order, const Matrix<N> marks) {
  const Index n = order.rows;
  N invalid{};
  marks.each([](Index, Index, N& x) { x = N{}; });
  for (int l = 0; l < N::lanes; ++l) {
    bool valid = l < group.count();
    for (Index i = 0; valid && i < n; ++i) {
      const Index index = from.read(group.first() + l, i);
      valid = 0 <= index && index < n && !Lane(marks(index, 0), l).read();
      if (valid) Lane(marks(index, 0), l).write(1), Lane(order(i, 0), l).write(index);
    }
    for (Index i = 0; !valid && i < n; ++i) Lane(order(i, 0), l).write(i);
    Lane(invalid, l).write(!valid);
  }
  return is_index(invalid, 1);
}

template <typename N>
DIFFQR_ROUTINE void store_order(const Group<N>& group, const Indices to, const Matrix<N> order) {
  for (int l = 0; l < group.count(); ++l) {
    for (Index i = 0; i < order.rows; ++i)
      to.write(group.first() + l, i, Lane(order(i, 0), l).read());
  }
}

}  // namespace
