// Permutations that differ from lane to lane. An index travels as the bits of a Number's real part.
#pragma once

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
  auto found = all[0];
  for (unsigned l = 1; l < sizeof all / sizeof found; ++l) found |= all[l];
  return found;
}

template <typename N>
void count_up(const Matrix<N>& order) {
  order.each([](Index i, Index, N& x) { x = as_index<N>(i); });
}

// Exchanges row j with each lane's row `other`, which is not above it.
template <typename N>
void exchange_rows(const Matrix<N>& a, Index j, N other) {
  if constexpr (N::lanes == 1) {
    const Index i = Lane(other, 0).read();
    for (Index c = 0; c < a.columns; ++c) {
      const N top = a(j, c);
      a(j, c) = a(i, c), a(i, c) = top;
    }
    return;
  }
  for (Index i = j + 1; i < a.rows; ++i) {
    const auto here = is_index(other, i);
    if (a.columns > 12 && !any(here)) continue;  // shorter rows cost less than a missed branch
    for (Index c = 0; c < a.columns; ++c) {
      const N top = a(j, c).in_registers(), low = a(i, c).in_registers();
      a(j, c) = choose(here, low, top), a(i, c) = choose(here, top, low);
    }
  }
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
