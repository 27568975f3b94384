// float32 GEMMs from OpenBLAS, on the calling thread.
#pragma once

#include <cstdint>

namespace tokenyard::cpu {

// Lines of floats, `stride` apart. Each line runs along k, unless `transposed`.
struct Panel {
  const float* data;
  int stride;
  bool transposed = false;
};

// acc[m, n] += rows[m, k] · weights[n, k]ᵀ
void multiply_add(Panel rows, Panel weights, int m, int n, int k, float* acc, int acc_stride);

// acc[m, n] += left[k, m]ᵀ · right[k, n]
void multiply_add_columns(Panel left, Panel right, int m, int n, int k, float* acc, int acc_stride);

// OpenBLAS keeps a fixed table of buffers, sized for the 64 threads that it is usually built for.
inline constexpr int kMaxThreads = 64;

// Up to this many rows, a GEMV for each beats packing the weights for a GEMM.
inline constexpr int kFewRows = 6;

}  // namespace tokenyard::cpu
