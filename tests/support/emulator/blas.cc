// The part of cuBLAS that the launcher calls, on host memory.
#include <complex>
#include <cstdint>

namespace {

constexpr int kInvalidValue = 7;

template <typename T>
T entry(const T* x, int op, int leading, int i, int j) {
  const T value = op == 0 ? x[i + int64_t(j) * leading] : x[j + int64_t(i) * leading];
  if constexpr (!std::is_floating_point_v<T>) {
    if (op == 2) return std::conj(value);
  }
  return value;
}

}  // namespace

#define GEMM(letter, T)                                                                          \
  extern "C" int cublas##letter##gemmStridedBatched(                                             \
      void*, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a, int lda,       \
      long long stride_a, const T* b, int ldb, long long stride_b, const T* beta, T* c, int ldc, \
      long long stride_c, int batch) {                                                           \
    if (lda < (op_a ? k : m) || ldb < (op_b ? n : k) || ldc < m) return kInvalidValue;           \
    for (; batch > 0; --batch, a += stride_a, b += stride_b, c += stride_c) {                    \
      for (int j = 0; j < n; ++j) {                                                              \
        for (int i = 0; i < m; ++i) {                                                            \
          T sum = 0, &out = c[i + int64_t(j) * ldc];                                             \
          for (int l = 0; l < k; ++l)                                                            \
            sum += entry(a, op_a, lda, i, l) * entry(b, op_b, ldb, l, j);                        \
          out = *alpha * sum + (*beta == T(0) ? T(0) : *beta * out);                             \
        }                                                                                        \
      }                                                                                          \
    }                                                                                            \
    return 0;                                                                                    \
  }

GEMM(S, float)
GEMM(D, double)
GEMM(C, std::complex<float>)
GEMM(Z, std::complex<double>)

extern "C" int cublasCreate_v2(void**) { return 0; }
extern "C" int cublasSetStream_v2(void*, void*) { return 0; }
extern "C" int cublasSetWorkspace_v2(void*, void* workspace, size_t) {
  return uintptr_t(workspace) % 256 ? kInvalidValue : 0;
}
