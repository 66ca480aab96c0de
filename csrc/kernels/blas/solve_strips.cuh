// X T = S for an upper triangular T of at most 8 W x 8 W. A block solves 32 RM rows of S at a time.
//
// In    t        (n, n), read on and above the diagonal
//       s        (m, n)
//       inverse  (1, n), optional: stands for 1 / (diagonal of T), which is then not read
// Out   x        (m, n); may alias s
// All strides are free, so flips and transposes give every other triangular system.
//
// Each warp has a strip of W columns, and each lane RM rows of that in registers. In turn, a warp
// solves for its strip, and the later ones subtract its share. All lanes need the same entry of T
// at once, and exchange nothing.
#pragma once
#include "../common/tile.cuh"

template <typename T, int W, int RM>
struct SolveStrips {
  static constexpr int warps = 8, threads = 32 * warps, min_blocks = 1;
  static constexpr int rows = 32 * RM, width = 16 / sizeof(T);
  using Run = Pack<T, width>;

  struct Args {
    View<T> t, s, inverse, x;
    Index parts, height;  // blocks for each matrix, and the rows of one
    Index m, n, unit_diagonal;
  };
  struct Shared {
    Run t[warps * (warps + 1) / 2 * W][W / width];  // strip by strip, down to the diagonal
    Run x[warps][rows][W / width + 1];              // padded, so that lanes meet different banks
    T inverse[warps * W];
  };

  // Calls f(i, j) for this lane's entries of a strip of `height` rows. The lanes form a patch that
  // is long in the direction in which `view` is contiguous.
  template <typename F>
  MEMBER void each_entry(const View<T>& view, int height, F&& f) {
    const unsigned lane = thread_index() % 32u;
    const bool by_rows = view.col == 1 || view.col == -1;
    const int i = by_rows ? lane / 8 : lane % 8, j = by_rows ? lane % 8 : lane / 8;
    const int down = by_rows ? 4 : 0, across = 4 - down;
    T* first = &view.at(i, j);
    const Index second = down * view.row + across * view.col;
#pragma unroll 4
    for (int top = 0; top < height; top += 8, first += 8 * view.row) {
#pragma unroll
      for (int left = 0; left < W; left += 8) {
        T* address = first + left * view.col;
        f(top + i, left + j, address), f(top + i + down, left + j + across, address + second);
      }
    }
  }

  template <int N>
  MEMBER T& entry(Run (*strip)[N], int i, int j) {
    return reinterpret_cast<T*>(strip[i])[j];
  }

  // Solves with a block on the diagonal.
  MEMBER void solve(T (&s)[RM][W], const Run (*t)[W / width], const T* inverse) {
#pragma unroll
    for (int k = 0; k < W; ++k) {
#pragma unroll
      for (int i = 0; i < RM; ++i) s[i][k] = s[i][k] * inverse[k];
#pragma unroll
      for (int run = (k + 1) / width; run < W / width; ++run) {
        const Run right = t[k][run];
#pragma unroll
        for (int e = 0; e < RM * width; ++e) {
          const int i = e / width, j = run * width + e % width;
          if (j > k) s[i][j] = multiply_add(-s[i][k], right.at[e % width], s[i][j]);
        }
      }
    }
  }

  // s -= x t, where `x` is this lane's first row.
  MEMBER void subtract(T (&s)[RM][W], const Run (*x)[W / width + 1], const Run (*t)[W / width]) {
#pragma unroll
    for (int first = 0; first < W; first += width) {
      Run left[RM];
#pragma unroll
      for (int i = 0; i < RM; ++i) left[i] = x[32 * i][first / width];
#pragma unroll
      for (int e = 0; e < W; ++e) {
        const int k = e / (W / width), run = e % (W / width);
        const Run right = t[first + k][run];
#pragma unroll
        for (int f = 0; f < RM * width; ++f) {
          T& to = s[f / width][run * width + f % width];
          to = multiply_add(-left[f / width].at[k], right.at[f % width], to);
        }
      }
    }
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const int warp = thread_index() / 32, lane = thread_index() % 32, left = warp * W;
    const int n = covered(args.n - left, W), steps = (int(args.n) + W - 1) / W;
    const unsigned b = block_index() / unsigned(args.parts);
    const Index first = (block_index() - b * args.parts) * args.height;
    const Index end = lesser(first + args.height, args.m);
    const auto t = shared.t + warp * (warp + 1) / 2 * W;
    const auto x = shared.x[warp];

    // T is taken as it is stored. If that is its conjugate, all else is conjugated instead.
    const View<T> triangle = args.t.matrix(b).from(0, left);
    const auto flip = [&](bool conjugated, T y) {
      return is_complex<T> && conjugated != bool(triangle.conjugated) ? conj(y) : y;
    };
    each_entry(triangle, n ? left + W : 0, [&](int i, int j, const T* from) {
      copy_async<sizeof(T)>(&entry(t, i, j), from, j < n && i < left + j ? sizeof(T) : 0);
    });

#pragma unroll 1
    for (Index top = first; top < end; top += rows) {
      const int m = covered(end - top, rows);
      each_entry(args.s.matrix(b).from(top, left), rows, [&](int i, int j, const T* from) {
        copy_async<sizeof(T)>(&entry(x, i, j), from, i < m && j < n ? sizeof(T) : 0);
      });
      commit_copies();
      if (top == first && lane < W) {
        T inverse = T(1);
        if (lane < n && args.inverse) {
          inverse = flip(false, args.inverse.matrix(b).read(0, left + lane));
        } else if (lane < n && !args.unit_diagonal) {
          inverse = reciprocal(triangle.at(left + lane, lane));
        }
        shared.inverse[left + lane] = inverse;
      }
      await_copies<0>();
      sync_warp();  // publishes the warp's strips
      T s[RM][W];
#pragma unroll
      for (int e = 0; e < RM * W / width; ++e) {
        const int i = e % RM, run = e / RM;
        const Run values = x[lane + 32 * i][run];
#pragma unroll
        for (int j = 0; j < width; ++j)
          s[i][run * width + j] = flip(args.s.conjugated, values.at[j]);
      }

#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        if (step == warp) {
          solve(s, t + left, shared.inverse + left);
#pragma unroll
          for (int e = 0; e < RM * W / width; ++e) {
            const int i = e % RM, run = e / RM;
            Run values;
#pragma unroll
            for (int j = 0; j < width; ++j) values.at[j] = s[i][run * width + j];
            x[lane + 32 * i][run] = values;
          }
        }
        sync_block();  // publishes that strip of X
        if (step < warp && n) subtract(s, shared.x[step] + lane, t + step * W);
      }

      each_entry(args.x.matrix(b).from(top, left), rows, [&](int i, int j, T* to) {
        write_if(i < m && j < n, to, flip(false, entry(x, i, j)));
      });
      sync_warp();  // the strip has been read
    }
  }
};
