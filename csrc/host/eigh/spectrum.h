// What eigh and its pullback share: real operands beside complex ones, and the vectors' anchors.
#pragma once

#include "../common/lanes.h"

namespace {

template <typename N>
using RealOf = Number<typename N::Real, false, N::registers>;

// The same matrices, for real operands, with room for `rows` rows of n out of the group's scratch.
template <typename N>
Group<RealOf<N>> real_group(Group<N>& group, Index rows, Index n) {
  return {group.first() / N::lanes, group.first() + group.count(), group.take(1, rows * n).data};
}

// The first entry of a column with at least 0.9 of the largest magnitude.
template <typename N>
struct Anchor {
  using R = typename N::Real;
  using Reals = typename N::Reals;
  Reals row = R(0);
  N value{};

  Anchor(const N* column, Index n) {
    Reals largest = R(0);
    for (Index i = 0; i < n; ++i) largest = larger(largest, column[i].squared());
    const Reals least = largest * R(0.81);
    for (Index i = n - 1; i >= 0; --i) {
      const auto small = column[i].squared() < least;
      row = select(small, row, R(i));
      for (int p = 0; p < N::parts; ++p) {
        value.part[p] = select(small, value.part[p], column[i].part[p]);
      }
    }
  }

  typename N::Mask is_not(Index i) const { return Reals(0) < N::absolute(row - R(i)); }
};

}  // namespace
