// The matrices of a block's teams in shared memory, and their way from and to global memory.
#pragma once
#include "../common/tile.cuh"

template <typename T>
constexpr int pack_width = 16 / sizeof(T);
template <typename T>
using FullPack = Pack<T, pack_width<T>>;

// Rows x Columns, with rows an odd number of packs apart: lanes that each take a row meet different
// banks.
template <typename T, int Rows, int Columns>
struct alignas(16) Stage {
  static constexpr int rows = Rows, columns = Columns, width = pack_width<T>;
  T at[Rows][(Columns / width | 1) * width];

  DEVICE FullPack<T>& pack(int i, int j) { return *reinterpret_cast<FullPack<T>*>(&at[i][j]); }
};

// Padded to an odd number of packs, so that the same entries of neighbouring teams lie in different
// banks.
template <typename Part>
struct Staggered : Part {
  char padding[sizeof(Part) % 32 ? 32 : 16];
};

// All threads of a block move the stages of its `Teams` together, so that neighbouring lanes meet
// neighbouring addresses however small a matrix is. Only the first `live` teams have a matrix.
template <typename T, int Rows, int Columns, int Teams, int Threads>
struct Mover {
  static constexpr int width = pack_width<T>;
  int live, m, n;

  // Starts to fill the leading m x n of stage_of(team), and pads it with zeros. Row i comes from
  // row source_of(team, i) of `from`. It does not conjugate.
  template <typename F>
  DEVICE void fetch(const View<T>& from, F&& stage_of) const {
    fetch(from, stage_of, [](int, int i) { return i; });
  }
  template <typename F, typename G>
  DEVICE void fetch(const View<T>& from, F&& stage_of, G&& source_of) const {
    const auto copy = [&](auto count, int team, int i, int j) {
      constexpr int bytes = decltype(count)::value * sizeof(T);
      const bool inside = team < live && i < m && j < n;
      const T* address = &from.matrix(team).at(source_of(team, i), j);
      copy_async<bytes>(&stage_of(team).at[i][j], address, inside ? bytes : 0);
    };
    each_run(from, copy);
    commit_copies();
  }

  // Writes row i of stage_of(team) to row place_of(team, i) of `to`.
  template <typename F, typename G>
  DEVICE void store(const View<T>& to, F&& stage_of, G&& place_of) const {
    const auto copy = [&](auto count, int team, int i, int j) {
      using Run = Pack<T, decltype(count)::value>;
      if (team < live && i < m && j < n) {
        *reinterpret_cast<Run*>(&to.matrix(team).at(place_of(team, i), j)) =
            *reinterpret_cast<const Run*>(&stage_of(team).at[i][j]);
      }
    };
    each_run(to, copy);
  }

  // Calls f(team, outer, inner) for this thread's share of all such triples.
  template <int Outer, int Inner, typename F>
  MEMBER void each(F&& f) {
    constexpr int across = lesser(Inner, Threads), down = lesser(Outer, Threads / across);
    constexpr int beside = Threads / across / down;
    const unsigned own = unsigned(thread_index()) % Threads;
    const int first_team = own / (across * down);
    if (beside > Teams && first_team >= Teams) return;
#pragma unroll(down == Outer ? 8 : 1)
    for (int team = 0; team < Teams; team += beside) {
#pragma unroll(across == Inner ? 8 : 1)
      for (int outer = 0; outer < Outer; outer += down) {
#pragma unroll
        for (int inner = 0; inner < Inner; inner += across) {
          f(team + first_team, outer + own / across % down, inner + own % across);
        }
      }
    }
  }

 private:
  // Calls f(count, team, i, j) for runs of `count` entries, in the order in which `view` lies.
  template <typename F>
  DEVICE void each_run(const View<T>& view, F&& f) const {
    if (view.col == 1 && (view.batch | view.row | n) % width == 0 && Index(view.data) % 16 == 0) {
      each<Rows, Columns / width>(
          [&](int team, int i, int j) { f(Constant<width>(), team, i, j * width); });
    } else if (view.row == 1) {
      each<Columns, Rows>([&](int team, int j, int i) { f(Constant<1>(), team, i, j); });
    } else {
      each<Rows, Columns>([&](int team, int i, int j) { f(Constant<1>(), team, i, j); });
    }
  }
};
