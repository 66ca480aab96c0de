// How the product kernels bring their operands to shared memory.
#pragma once
#include "../common/view.cuh"

// A Size x Depth slab of one operand in shared memory. It keeps the operand's own order, with rows
// padded so that the lanes which read a fragment together meet different banks.
template <typename T, int Size, int Depth, bool DepthFastest, int Threads>
struct alignas(16) Slab {
  static constexpr int width = 16 / sizeof(T);
  static constexpr int outer = DepthFastest ? Size : Depth, inner = DepthFastest ? Depth : Size;
  T data[outer][inner + (DepthFastest ? 4 : 2 * width)];

  DEVICE T at(int i, int k) const { return DepthFastest ? data[i][k] : data[k][i]; }

  // Walks along the depth of `size` rows of an operand, and copies it slab by slab.
  class Reader {
   public:
    DEVICE Reader(const View<T>& from, int size) : size_(size) {
      const View<T> source = DepthFastest ? from : from.transposed();
      aligned_ = source.col == 1 && source.row % width == 0 && Index(source.data) % 16 == 0;
      i_ = aligned_ ? thread_index() / (inner / width) : thread_index() / inner;
      j_ = aligned_ ? thread_index() % (inner / width) * width : thread_index() % inner;
      next_ = reinterpret_cast<const char*>(&source.at(i_, j_));
      down_ = source.row * Index(sizeof(T) * Threads / inner) * (aligned_ ? width : 1);
      onward_ = from.col * Index(Depth * sizeof(T));
    }

    // Starts to copy the next `depth` columns, padded with zeros.
    DEVICE void fetch(Slab& to, int depth) {
      const int rows = DepthFastest ? size_ : depth, columns = DepthFastest ? depth : size_;
      if (!aligned_) {
        copy<1>(to, rows - i_, columns - j_);
      } else if (rows == outer && columns == inner) {
        copy<width>(to, outer, inner);  // constants, which remove the guards
      } else {
        copy<width>(to, rows - i_, columns - j_);
      }
      next_ += onward_;
    }

   private:
    template <int Width>
    DEVICE void copy(Slab& to, int rows, int columns) const {
      constexpr int down = Threads * Width / inner;
      static_assert(Threads * Width % inner == 0 && outer % down == 0,
                    "threads must tile the slab evenly");
      const int bytes = greater(0, lesser(columns, Width)) * sizeof(T);
      const char* from = next_;
#pragma unroll
      for (int i = 0; i < outer; i += down, from += down_) {
        copy_async<Width * sizeof(T)>(&to.data[i_ + i][j_], from, i < rows ? bytes : 0);
      }
    }

    const char* next_;
    Index down_, onward_;
    int size_, i_, j_;
    bool aligned_;
  };
};
