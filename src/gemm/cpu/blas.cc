#include "gemm/cpu/blas.h"

#include <cblas.h>

#include <mutex>

// The build of OpenBLAS that the Python package bundles has a prefix on its names.
#ifdef TOKENYARD_SCIPY_OPENBLAS
#define TY_BLAS(name) scipy_##name
#else
#define TY_BLAS(name) name
#endif

namespace tokenyard::cpu {
namespace {

// Tasks are spread over the caller's threads, so OpenBLAS must not add its own.
void configure() {
  static std::once_flag configured;
  std::call_once(configured, [] { TY_BLAS(openblas_set_num_threads)(1); });
}

}  // namespace

void multiply_add_columns(Panel left, Panel right, int m, int n, int k, float* acc, int acc_stride) {
  configure();
  TY_BLAS(cblas_sgemm)(CblasRowMajor, CblasTrans, CblasNoTrans, m, n, k, 1.0F, left.data, left.stride,
                       right.data, right.stride, 1.0F, acc, acc_stride);
}

void multiply_add(Panel rows, Panel weights, int m, int n, int k, float* acc, int acc_stride) {
  configure();
  if (m > kFewRows) {
    TY_BLAS(cblas_sgemm)(CblasRowMajor, CblasNoTrans, weights.transposed ? CblasNoTrans : CblasTrans, m, n, k,
                         1.0F, rows.data, rows.stride, weights.data, weights.stride, 1.0F, acc, acc_stride);
  } else {
    for (std::int64_t row = 0; row < m; ++row) {
      TY_BLAS(cblas_sgemv)(CblasRowMajor, weights.transposed ? CblasTrans : CblasNoTrans,
                           weights.transposed ? k : n, weights.transposed ? n : k, 1.0F, weights.data,
                           weights.stride, rows.data + row * rows.stride, 1, 1.0F, acc + row * acc_stride, 1);
    }
  }
}

}  // namespace tokenyard::cpu
