// The arithmetic of derivative.h, for 8 values at a time. A pass and a GEMM's epilogue both run it, so they
// give the same bits.
#pragma once

#include "formats/cuda/vec8.cuh"
#include "gemm/common/derivative.h"

namespace tokenyard::gpu {

// What a Derivative reads for one vec8, beside its gradient, and what it writes.
struct DerivativeInputs {
  uint4 gate{};
  uint4 up{};
  float weight = 1.0F;
};

struct DerivativeOutputs {
  uint4 d_gate, d_up, intermediate;
  float dot;
};

// The whole warp calls it, and eight neighbouring lanes take the kDotColumns columns of one row. Only the
// first `count` columns add to the dot. `partials_at` comes from with_partials.
template <DType kType, class PartialsAt>
__device__ __forceinline__ DerivativeOutputs derive(PartialsAt partials_at, uint4 grad,
                                                    const DerivativeInputs& inputs, int count) {
  Vec8 values, gate, up;
  unpack_vec8<kType>(grad, values);
  unpack_vec8<kType>(inputs.gate, gate);
  unpack_vec8<kType>(inputs.up, up);
  float dot = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Partials partials = partials_at(gate[i], up[i]);
    if (i < count) dot = fmaf(values[i], partials.value, dot);
    const float weighted = inputs.weight * values[i];
    gate[i] = weighted * partials.by_gate;
    up[i] = weighted * partials.by_up;
    values[i] = inputs.weight * partials.value;
  }
#pragma unroll
  for (int distance = 1; distance < kDotColumns / 8; distance *= 2)
    dot += __shfl_xor_sync(kAllLanes, dot, distance);
  return {pack_vec8<kType>(gate), pack_vec8<kType>(up), pack_vec8<kType>(values), dot};
}

// partials_of for plain SwiGLU, in half the instructions. Subnormal numbers count as zero.
__device__ inline Partials swiglu_partials(float gate, float up) {
  float sigmoid = gate * -1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  const float silu = gate * sigmoid;
  return {silu * up, fmaf(silu, 1.0F - sigmoid, sigmoid) * up, silu};
}

// Calls body(function), where function(gate, up) gives the Partials.
template <class Body>
__device__ __forceinline__ void with_partials(const Activation& activation, Body body) {
  if (is_plain_swiglu(activation))
    return body([](float gate, float up) { return swiglu_partials(gate, up); });
  body([&](float gate, float up) { return partials_of(activation, gate, up); });
}

}  // namespace tokenyard::gpu
