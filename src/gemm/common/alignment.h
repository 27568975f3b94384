// How operands lie in memory. The GPU kernels move 16 bytes at a time, so this decides which can read them.
#pragma once

#include <cstdint>
#include <optional>

#include "gemm/common/weights.h"

namespace tokenyard {

inline std::int64_t bytes_between(const Tensor& from, const Tensor& to) {
  return reinterpret_cast<std::intptr_t>(to.data) - reinterpret_cast<std::intptr_t>(from.data);
}

// Whether a tensor map can have a stride of this many bytes.
inline bool is_tma_stride(std::int64_t bytes) {
  return bytes > 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40;
}

// Whether `tensor` is contiguous along dimension `dim`, and each such line starts on a multiple of 16 bytes.
inline bool is_aligned_along(const Tensor& tensor, int dim) {
  for (int other = 0; other < tensor.ndim; ++other) {
    if (tensor.shape[other] == 1) continue;
    const std::int64_t stride = tensor.strides[other];
    if (other == dim ? stride != 1 : !is_tma_stride(stride * size_of(tensor.dtype))) return false;
  }
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

// For a stack's scales or zero points, which it need not have.
inline bool is_contiguous_along_k(const Tensor& scales) {
  return scales.ndim == 0 || scales.shape[2] == 1 || scales.strides[2] == 1;
}

// Whether quantised weights can be read 8 at a time.
inline bool has_vec8_rows(const Weights& weights) {
  const WeightView view(weights);
  return has_vec8_rows(view.format, view.planes.of[kData], weights.k()) &&
         view.group_steps[kData] % (has_4_bits(view.format) ? 4 : 8) == 0;
}

// If the elements of 16-bit gate and up weights alternate in memory, along n: the two as one matrix.
inline std::optional<Weights> interleaved_columns(const Weights& gate, const Weights& up) {
  if (gate.data.strides != up.data.strides || gate.data.strides[1] != 2 ||
      bytes_between(gate.data, up.data) != 2)
    return std::nullopt;
  Weights whole = gate;
  whole.data.shape[1] *= 2;
  whole.data.strides[1] = 1;
  return whole;
}

}  // namespace tokenyard
