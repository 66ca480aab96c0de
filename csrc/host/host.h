// The CPU kernels, as the launcher sees them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace diffqr::host {

// A step's function. `threads` is the most that it may use; 0 leaves that to the environment.
using Function = void (*)(const void* arguments, const void* grid, int threads);

// Asks for huge pages under a large result. A framework's fresh memory is otherwise faulted in
// 4 KiB at a time, which can take longer than the kernel.
void expect_writes(void* data, size_t bytes);

// Calls work(arguments, i, scratch) for each i below `count`, on as many threads as a total `cost`
// in multiply-adds repays. Each thread has its own scratch memory, aligned to 64 bytes.
void for_each_group(void (*work)(const void*, int64_t, void*), const void* arguments, int64_t count,
                    double cost, size_t scratch_bytes, int threads);

}  // namespace diffqr::host
