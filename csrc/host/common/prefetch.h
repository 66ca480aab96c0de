// Asks for memory a few lines at a time, in between arithmetic, so that the two overlap. A
// processor drops much of a longer burst.
#pragma once

#include <cstdint>

namespace {

template <typename N>
class Prefetch {
 public:
  // Queues the memory of that many Numbers. The address is an integer, since it may lie past an
  // array's end.
  void add(uintptr_t first, uintptr_t numbers) {
    if (count_ < kMostRanges) ranges_[count_++] = {first, first + numbers * sizeof(N)};
  }

  // Asks for what goes with `Steps` steps of a kernel, such as a tile or one column's reflection.
  template <int Steps = 1>
  void advance() {
    if (N::lanes == 1) return;
    if (now_.next >= now_.end) {
      if (taken_ == count_) return;
      now_ = ranges_[taken_++];
    }
    constexpr int lines = (Steps * kPace * sizeof(N) + kLine - 1) / kLine;
    for (int line = 0; line < lines; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(now_.next + line * kLine), 0, 2);
    }
    now_.next += lines * kLine;
  }

 private:
  static constexpr int kLine = 64;  // bytes
  static constexpr int kPace = 6;   // Numbers a step; measured on Zen 3, from 4 x 4 to 32 x 32
  static constexpr int kMostRanges = 5;

  struct Range {
    uintptr_t next, end;
  };
  Range now_{}, ranges_[kMostRanges];
  int count_ = 0, taken_ = 0;
};

}  // namespace
