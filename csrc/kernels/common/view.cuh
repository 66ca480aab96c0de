// A stack of strided matrices, as the planner passes it. Every field of a kernel's arguments is
// eight bytes wide, so the planner packs them without knowing C++'s layout rules.
#pragma once
#include "scalar.cuh"

// Reads and writes that do nothing unless `wanted`. Such a read gives zero.
template <typename T>
DEVICE void read_if(bool wanted, const void* from, T& x) {
  if constexpr (is_complex<T>) {
    load_if(wanted, from, x.re, x.im);
  } else {
    load_if(wanted, from, x);
  }
}
template <typename T>
DEVICE void write_if(bool wanted, void* to, T x) {
  if constexpr (is_complex<T>) {
    store_if(wanted, to, x.re, x.im);
  } else {
    store_if(wanted, to, x);
  }
}

template <typename T>
struct View {
  T* data;                       // null for an absent operand
  Index batch, piece, row, col;  // strides in elements; a piece is a part of one matrix
  Index conjugated;              // applies to reads

  DEVICE explicit operator bool() const { return data != nullptr; }
  DEVICE View matrix(Index b, Index p = 0) const { return moved(b * batch + p * piece); }
  DEVICE View from(Index i, Index j) const { return moved(i * row + j * col); }
  DEVICE View transposed() const { return {data, batch, piece, col, row, conjugated}; }
  DEVICE T& at(Index i, Index j) const { return data[i * row + j * col]; }
  DEVICE T read(Index i, Index j) const { return conjugated ? conj(at(i, j)) : at(i, j); }
  DEVICE T read_where(bool wanted, Index i, Index j) const {
    T x;
    read_if(wanted, data + (i * row + j * col), x);
    return conjugated ? conj(x) : x;
  }

 private:
  DEVICE View moved(Index by) const { return {data + by, batch, piece, row, col, conjugated}; }
};

// A row of integers for each matrix: 64 bits each if `wide`, else 32.
struct Indices {
  void* data;  // null for an absent operand
  Index batch, piece, row, col;
  Index wide;

  DEVICE explicit operator bool() const { return data != nullptr; }
  DEVICE Index read(Index b, Index j) const {
    const Index at = b * batch + j * col;
    return wide ? static_cast<Index*>(data)[at] : Index(static_cast<int*>(data)[at]);
  }
  DEVICE void write(Index b, Index j, Index value) const {
    const Index at = b * batch + j * col;
    if (wide) {
      static_cast<Index*>(data)[at] = value;
    } else {
      static_cast<int*>(data)[at] = int(value);
    }
  }
};

// A length that is dealt to the pieces, `step` to each but the last. With step 0 all see the whole.
struct Extent {
  Index total, step;
  DEVICE Index of(Index piece) const { return step ? lesser(step, total - piece * step) : total; }
};
