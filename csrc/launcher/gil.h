#pragma once

#include <Python.h>
#include <unistd.h>

namespace diffqr {

// Releases the GIL for a scope.
class WithoutGil {
 public:
  ~WithoutGil() {
    // Before 3.14, an exiting interpreter ends a daemon thread here by unwinding it, which would
    // abort the process. The thread waits for the exit instead, as later versions have it do.
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

}  // namespace diffqr
