// A kernel that does nothing. It shows that kernels build and load, and the driver is asked what
// clusters it could be launched in.
#pragma once
#include "device.cuh"

struct Probe {
  struct Args {};
  struct Shared {};
  static constexpr int threads = 32, min_blocks = 1;

  MEMBER void run(const Args&, Shared&) {}
};
