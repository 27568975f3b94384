// derivative.h, an octet at a time. A pass and a product's epilogue both run it, so they give the same bits.
#pragma once

#include "formats/cuda/octet.cuh"
#include "gemm/derivative.h"

namespace tokenyard::gpu {

// Of a 16-bit matrix that is `width` wide. What lies past that reads as zeros, and is not written.
// kWhole promises that the matrix is aligned and `width` a multiple of 8.
template <bool kWhole = false>
__device__ uint4 load_octet(const Matrix& matrix, std::int64_t row, int column, int width) {
  const Row from = matrix.row(row).from(column);
  if (column + 8 <= width && (kWhole || matrix.aligned())) return *reinterpret_cast<const uint4*>(from.data);
  return kWhole ? uint4{} : gather_octet(from, width - column);
}

template <bool kWhole = false>
__device__ void store_octet(uint4 packed, const Matrix& matrix, std::int64_t row, int column, int width) {
  const Row to = matrix.row(row).from(column);
  if (column + 8 <= width && (kWhole || matrix.aligned())) {
    *reinterpret_cast<uint4*>(to.data) = packed;
  } else if constexpr (!kWhole) {
    scatter_octet(packed, to, width - column);
  }
}

// One lane's octet of a Derivative. Eight neighbouring lanes take the kDotColumns columns of one row, and a
// lane with no row has a `width` of 0.
template <DType kType, bool kWhole>
class OctetDerivative {
 public:
  OctetDerivative() = default;

  // Starts the loads.
  __device__ OctetDerivative(const Derivative& job, int row, int column, int width)
      : gate_(load_octet<kWhole>(job.gate, row, column, width)),
        up_(load_octet<kWhole>(job.up, row, column, job.up ? width : 0)),
        weight_(width > 0 ? job.weight_of(row) : 0.0F) {}

  // The whole warp calls it. `kind` is as in slopes_of.
  __device__ __forceinline__ void finish(const Derivative& job, Activation::Kind kind, uint4 grad, int row,
                                         int column, int width) const {
    Octet values, gate, up;
    unpack_octet<kType>(grad, values);
    unpack_octet<kType>(gate_, gate);
    unpack_octet<kType>(up_, up);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Slopes slopes = slopes_of(kind, job.activation, gate[i], up[i]);
      if (column + (kWhole ? 0 : i) < width) dot = fmaf(values[i], slopes.value, dot);
      gate[i] = weight_ * values[i] * slopes.by_gate;
      up[i] = weight_ * values[i] * slopes.by_up;
      values[i] = weight_ * slopes.value;
    }
    store_octet<kWhole>(pack_octet<kType>(gate), job.d_gate, row, column, width);
    if (job.d_up) store_octet<kWhole>(pack_octet<kType>(up), job.d_up, row, column, width);
    if (job.middle) store_octet<kWhole>(pack_octet<kType>(values), job.middle, row, column, width);
#pragma unroll
    for (int distance = 1; distance < kDotColumns / 8; distance *= 2)
      dot += __shfl_xor_sync(kAllLanes, dot, distance);
    if (job.dots && column < width && column % kDotColumns == 0)
      job.dots.row(row).at<float>(column / kDotColumns) = dot;
  }

 private:
  uint4 gate_{};
  uint4 up_{};
  float weight_ = 0;
};

// Calls body(kind), with the commonest kind as a constant.
template <class Body>
__device__ __forceinline__ void with_kind(const Activation& activation, Body body) {
  activation.kind == Activation::Kind::kSwiglu ? body(Activation::Kind::kSwiglu) : body(activation.kind);
}

}  // namespace tokenyard::gpu
