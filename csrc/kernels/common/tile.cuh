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

  // Calls f(i, c, address, inside) for each slot; `inside` says that it is in the leading m x n.
  template <typename F>
  DEVICE void each_address(const View<T>& view, int m, int n, F&& f) {
    char* address = reinterpret_cast<char*>(&view.at(tr, tc));
    const Index down = view.row * Index(TR * sizeof(T)), across = view.col * Index(TC * sizeof(T));
    m -= tr, n -= tc;
#pragma unroll
    for (int i = 0; i < RM; ++i, address += down) {
      const int width = i * TR < m ? n : 0;
#pragma unroll
      for (int c = 0; c < CN; ++c) f(i, c, address + c * across, c * TC < width);
    }
  }

  // Reads the leading m x n of `from`, and pads it with zeros.
  DEVICE void load(const View<T>& from, int m, int n) {
    each_address(from, m, n, [&](int i, int c, const char* address, bool inside) {
      read_if(inside, address, at[i][c]);
    });
    if (is_complex<T> && from.conjugated) each([&](int i, int c) { at[i][c] = conj(at[i][c]); });
  }

  // Writes value(i, c), in slots, to the leading m x n of `to`.
  // A constant `most_rows` bounds m, and saves the code for the other slots.
  template <typename F>
  DEVICE void store(const View<T>& to, int m, int n, F&& value, int most_rows = rows) {
    each_address(to, m, n, [&](int i, int c, char* address, bool inside) {
      if (i * TR < most_rows) write_if(inside, address, value(i, c));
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
