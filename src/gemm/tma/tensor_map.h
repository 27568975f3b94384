// Describes tensors to TMA.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "gemm/plan.h"
#include "tokenyard/tensor.h"

namespace tokenyard::tma {

// One dimension, innermost first.
struct Axis {
  std::int64_t size;
  std::int64_t stride;  // In elements.
  int box;
};

// Over the memory that starts with `first`, whose elements have 1 or 2 bytes, or are float32. The swizzle
// spans the box's innermost dimension, which is 32, 64 or 128 bytes. What lies outside the axes reads as
// zero.
CUtensorMap tensor_map(const Tensor& first, L2Promotion promotion, std::initializer_list<Axis> axes);

CUtensorMap matrix_map(const Tensor& matrix, L2Promotion promotion, int box_rows, int box_bytes);

// For weights that are contiguous along k: boxes of `rows` weight rows by `k` elements.
CUtensorMap stack_map(const Tensor& w, L2Promotion promotion, int rows, int k);

}  // namespace tokenyard::tma
