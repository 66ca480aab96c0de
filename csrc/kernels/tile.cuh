// A matrix in the registers of a team of TR x TC threads, dealt out like cards: thread (tr, tc)
// holds the rows tr + i TR and the columns tc + c TC. As an algorithm finishes leading rows and
// columns, every thread sheds the same slots, so the work stays balanced and the indices static.
// The TC threads of a row are neighbouring lanes of one warp.
#pragma once
#include "view.cuh"

template <int I>
struct Constant {
  static constexpr int value = I;
};
// Calls f(Constant<I>) for I = Begin, ..., End - 1.
template <int Begin, int End, typename F>
DEVICE void static_for(F&& f) {
  if constexpr (Begin < End) {
    f(Constant<Begin>());
    static_for<Begin + 1, End>(f);
  }
}

template <typename T, int TR, int RM, int TC, int CN>
struct Tile {
  static_assert(32 % TC == 0, "a row's threads must share a warp: choose TC dividing 32");
  static constexpr int rows = TR * RM, columns = TC * CN;

  int tr, tc;
  T at[RM][CN];

  DEVICE explicit Tile(int member) : tr(member / TC), tc(member % TC) {}
  DEVICE int row(int i) const { return tr + i * TR; }
  DEVICE int column(int c) const { return tc + c * TC; }

  template <typename F>
  DEVICE void each(F&& f) {
#pragma unroll
    for (int i = 0; i < RM; ++i) {
#pragma unroll
      for (int c = 0; c < CN; ++c) f(i, c);
    }
  }

  DEVICE void clear() {
    each([&](int i, int c) { at[i][c] = T(0); });
  }

  // Reads the leading m x n of `from`, and pads it with zeros.
  DEVICE void load(const View<T>& from, int m, int n) {
    const View<T> mine = from.from(tr, tc);
    m -= tr, n -= tc;
    each([&](int i, int c) {
      at[i][c] = T(0);
      if (i * TR < m && c * TC < n) at[i][c] = mine.at(i * TR, c * TC);
    });
    if (is_complex<T> && from.conjugated) each([&](int i, int c) { at[i][c] = conj(at[i][c]); });
  }

  // Writes value(i, c), in slots, to the leading m x n of `to`.
  template <typename F>
  DEVICE void store(const View<T>& to, int m, int n, F&& value) {
    const View<T> mine = to.from(tr, tc);
    m -= tr, n -= tc;
    each([&](int i, int c) {
      const T x = value(i, c);
      if (i * TR < m && c * TC < n) mine.at(i * TR, c * TC) = x;
    });
  }
  DEVICE void store(const View<T>& to, int m, int n) {
    store(to, m, n, [&](int i, int c) { return at[i][c]; });
  }
};

// How much of `remaining` rows or columns a tile of size `most` covers.
DEVICE int covered(Index remaining, int most) {
  return int(greater<Index>(0, lesser<Index>(remaining, most)));
}

// A view whose columns the planner promises to be adjacent, which turns addresses into constants.
template <typename T>
DEVICE View<T> row_major(View<T> view) {
  view.col = 1;
  return view;
}
