// Describes 16-bit tensors to TMA.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "tokenyard/tensor.h"

namespace tokenyard::sm90 {

// One dimension, innermost first.
struct Axis {
  std::int64_t size;
  std::int64_t stride;  // In elements.
  int box;
};

// Whether TMA can step by this many elements.
bool valid_stride(std::int64_t stride);

// Whether TMA can read `tensor` in lines along dimension `dim`.
bool has_lines(const Tensor& tensor, int dim);

// The swizzle spans the box's innermost dimension. What lies outside the tensor reads as zero.
CUtensorMap tensor_map(void* data, std::initializer_list<Axis> axes);

}  // namespace tokenyard::sm90
