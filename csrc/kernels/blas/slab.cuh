// How the product kernels bring their operands to shared memory. A slab is Size x Depth entries of
// one operand, in the operand's own order: `outer` lines of `inner` entries.
#pragma once
#include "../common/view.cuh"

template <typename T, int Size, int Depth, bool DepthFastest>
struct SlabShape {
  using Entry = T;
  static constexpr bool depth_fastest = DepthFastest;
  static constexpr int depth = Depth, width = 16 / sizeof(T);
  static constexpr int outer = DepthFastest ? Size : Depth, inner = DepthFastest ? Depth : Size;
};

// Lines are padded, so that the lanes which read a fragment together meet different banks.
template <typename T, int Size, int Depth, bool DepthFastest>
struct alignas(16) PaddedSlab : SlabShape<T, Size, Depth, DepthFastest> {
  using Shape = SlabShape<T, Size, Depth, DepthFastest>;
  T data[Shape::outer][Shape::inner + (DepthFastest ? 4 : 2 * Shape::width)];

  DEVICE T& place(unsigned line, unsigned j) { return data[line][j]; }
  DEVICE T at(int i, int k) const { return DepthFastest ? data[i][k] : data[k][i]; }
};

// Each 128 bytes are permuted instead, in units of 16. A copy to them takes half the cycles.
template <int Size, bool DepthFastest>
struct alignas(128) SwizzledSlab : SlabShape<float, Size, 32, DepthFastest> {
  using Shape = SlabShape<float, Size, 32, DepthFastest>;
  using Four = Pack<float, 4>;
  float data[Shape::outer][Shape::inner];

  DEVICE float& place(unsigned line, unsigned j) {
    return data[line][j ^ (DepthFastest ? line % 4 * 8 + (line & 4) : line / 4 % 4 * 8)];
  }
  // Terms k to k + 3 of row i. Eight lanes with the same k, and each i modulo 8, share no bank.
  DEVICE Four four(unsigned i, unsigned k) {
    if constexpr (DepthFastest) return reinterpret_cast<Four&>(place(i, k));
    const float* first = &place(k, i);
    return {first[0], first[Size], first[2 * Size], first[3 * Size]};
  }
  // The same of rows i and i + 1. Nor do lanes 4 g + t share any, with i = 2 g and k = 4 t.
  DEVICE void two_fours(unsigned i, unsigned k, Four& even, Four& odd) {
    if constexpr (DepthFastest) {
      even = four(i, k), odd = four(i + 1, k);
    } else {
      const auto* first = reinterpret_cast<Pack<float, 2>*>(&place(k, i));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const Pack<float, 2> pair = first[e * Size / 2];
        even.at[e] = pair.at[0], odd.at[e] = pair.at[1];
      }
    }
  }
};

// Walks along the depth of `size` rows of an operand, and copies it slab by slab, with the first
// `Threads` of the block.
template <typename Slab, int Threads>
class SlabReader {
  using T = typename Slab::Entry;
  static constexpr int outer = Slab::outer, inner = Slab::inner, width = Slab::width;

 public:
  DEVICE SlabReader(const View<T>& from, int size) : size_(size) {
    const View<T> source = Slab::depth_fastest ? from : from.transposed();
    aligned_ = source.col == 1 && source.row % width == 0 && Index(source.data) % 16 == 0;
    const T& first = aligned_ ? source.at(line(width), start(width)) : source.at(line(1), start(1));
    next_ = reinterpret_cast<const char*>(&first);
    down_ = source.row * Index(sizeof(T) * Threads / inner) * (aligned_ ? width : 1);
    onward_ = from.col * Index(Slab::depth * sizeof(T));
  }

  // Starts to copy the next `depth` columns, padded with zeros.
  DEVICE void fetch(Slab& to, int depth) {
    const int lines = Slab::depth_fastest ? size_ : depth;
    const int length = Slab::depth_fastest ? depth : size_;
    if (lines == outer && length == inner) {  // constants remove the guards
      aligned_ ? copy<width>(to, outer, inner) : copy<1>(to, outer, inner);
    } else if (aligned_) {
      copy<width>(to, lines - line(width), length - start(width));
    } else {
      copy<1>(to, lines - line(1), length - start(1));
    }
    next_ += onward_;
  }

 private:
  // Where this thread starts, if it copies `step` entries at a time.
  MEMBER unsigned line(unsigned step) {
    return thread_index() % unsigned(Threads) / (inner / step);
  }
  MEMBER unsigned start(unsigned step) { return thread_index() % (inner / step) * step; }

  template <int Width>
  DEVICE void copy(Slab& to, int lines, int length) const {
    constexpr int down = Threads * Width / inner;
    static_assert(Threads * Width % inner == 0 && outer % down == 0,
                  "threads must tile the slab evenly");
    const int bytes = greater(0, lesser(length, Width)) * sizeof(T);
    const char* from = next_;
#pragma unroll 16
    for (int i = 0; i < outer; i += down, from += down_) {
      T& place = to.place(line(Width) + i, start(Width));
      copy_async<Width * sizeof(T)>(&place, from, i < lines ? bytes : 0);
    }
  }

  const char* next_;
  Index down_, onward_;
  int size_;
  bool aligned_;
};
