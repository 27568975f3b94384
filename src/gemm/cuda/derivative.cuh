// derivative.h, an octet at a time. A pass and a product's epilogue both run it, so they give the same bits.
#pragma once

#include "formats/cuda/octet.cuh"
#include "gemm/derivative.h"

namespace tokenyard::gpu {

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

  // The whole warp calls it. `slopes_at` comes from with_slopes.
  template <class SlopesAt>
  __device__ __forceinline__ void finish(const Derivative& job, SlopesAt slopes_at, uint4 grad, int row,
                                         int column, int width) const {
    Octet values, gate, up;
    unpack_octet<kType>(grad, values);
    unpack_octet<kType>(gate_, gate);
    unpack_octet<kType>(up_, up);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Slopes slopes = slopes_at(gate[i], up[i]);
      if (kWhole || column + i < width) dot = fmaf(values[i], slopes.value, dot);
      const float weighted = weight_ * values[i];
      gate[i] = weighted * slopes.by_gate;
      up[i] = weighted * slopes.by_up;
      values[i] = weight_ * slopes.value;
    }
    store_octet<kWhole>(pack_octet<kType>(gate), job.d_gate, row, column, width);
    if (job.d_up) store_octet<kWhole>(pack_octet<kType>(up), job.d_up, row, column, width);
    if (job.middle) store_octet<kWhole>(pack_octet<kType>(values), job.middle, row, column, width);
    if (column >= width) dot = 0;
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

// slopes_of for plain SwiGLU, in half the instructions. Subnormal numbers count as zero.
__device__ inline Slopes swiglu_slopes(float gate, float up) {
  float sigmoid = gate * -1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  const float silu = gate * sigmoid;
  return {silu * up, fmaf(silu, 1.0F - sigmoid, sigmoid) * up, silu};
}

// Calls body(function), where function(gate, up) gives the Slopes.
template <class Body>
__device__ __forceinline__ void with_slopes(const Activation& activation, Body body) {
  if (is_plain_swiglu(activation)) return body([](float gate, float up) { return swiglu_slopes(gate, up); });
  body([&](float gate, float up) { return slopes_of(activation, gate, up); });
}

}  // namespace tokenyard::gpu
