// What becomes of a tile's accumulators. A warp that took over a tile from another leaves them in shared
// memory. The warp that began it adds those in order, applies the bias and the activation, and stores each
// row at its slot.
#pragma once

#include <cstdint>

#include "gemm/common/activate.h"
#include "gemm/common/cuda/args.h"
#include "layer/cuda/stream_k/mainloop.cuh"

namespace tokenyard::stream_k {

// Calls body(row, r, e) for this lane's rows of the batch. See Acc.
template <class Body>
__device__ __forceinline__ void for_each_row(const Batch& batch, Body body) {
#pragma unroll
  for (int i = 0; i < kMaxBatch / 4; ++i) {
    if (const int row = i / 2 * 8 + gpu::lane_index() % 4 * 2 + i % 2; row < batch.size)
      body(row, i / 2, i % 2);
  }
}

__device__ inline float4& partial_sum(const Args& args, int warp, int row) {
  return shared_array<float4>(
      args.layout.partial_sums)[(warp * args.batch_rows + row) * 8 + gpu::lane_index() / 4];
}

__device__ __forceinline__ void store_partial_sums(const Args& args, const Batch& batch, const Acc& acc) {
  const int warp = gpu::warp_index();
  for_each_row(batch, [&](int row, int r, int e) {
    partial_sum(args, warp, row) = {acc[r][0][e], acc[r][1][e], acc[r][0][2 + e], acc[r][1][2 + e]};
  });
}

__device__ __forceinline__ void add_partial_sums(const Args& args, const Batch& batch, int warp, Acc& acc) {
  for_each_row(batch, [&](int row, int r, int e) {
    const float4 sum = partial_sum(args, warp, row);
    acc[r][0][e] += sum.x;
    acc[r][1][e] += sum.y;
    acc[r][0][2 + e] += sum.z;
    acc[r][1][2 + e] += sum.w;
  });
}

// Before the main loop, so that finish_tile() finds them in L2.
__device__ inline void prefetch_bias(const Args& args, int expert, int tile) {
  const int column = own_column(args.weights, tile);
  const WeightView& view = args.weights.halves[own_half()];
  if (args.bias[0]) gpu::prefetch_to_l2(args.bias[own_half()].row(expert).from(column).data);
  if (view.planes.of[kOuter]) gpu::prefetch_to_l2(view.line(kOuter, expert, column).data);
}

__device__ __forceinline__ void finish_tile(const Args& args, const Batch& batch, int tile,
                                            float result_scale, const Acc& acc) {
  const TiledWeights& weights = args.weights;
  const int column = own_column(weights, tile);
  const float own_scale = weights.halves[own_half()].outer(batch.expert, column) * result_scale;
  const float own_bias = args.bias[0] ? args.bias[own_half()].real(batch.expert, column) : 0.0F;
  float scales[kLaneRows];
  float biases[kLaneRows];
#pragma unroll
  for (int j = 0; j < kLaneRows; ++j) {
    scales[j] = of_row(own_scale, j);
    biases[j] = of_row(own_bias, j);
  }

  // One copy of the activations' code serves all the lane's rows.
#pragma unroll 1
  for (int i = 0; i < kMaxBatch / 4; ++i) {
    const int row = i / 2 * 8 + gpu::lane_index() % 4 * 2 + i % 2;
    if (row >= batch.size) break;
    const int slot = slot_of(args, batch, row);
    const float weight =
        args.topk_weights ? args.topk_weights.real(slot / args.top_k, slot % args.top_k) : 1.0F;
    float values[kLaneRows];
#pragma unroll
    for (int j = 0; j < kLaneRows; ++j) {
      const auto of = [&](int r) {
        return i % 2 == 0 ? acc[r][j % 2][j / 2 * 2] : acc[r][j % 2][j / 2 * 2 + 1];
      };
      values[j] =
          fmaf(i < 2 ? of(0) : of(1), scales[j], (args.first ? 1.0F : gpu::early_factor(weight)) * biases[j]);
    }
    if (weights.gated()) {
      with_activation<true>(args.activation, [&](auto activate) {
        values[0] = activate(values[0], values[2]);
        values[1] = activate(values[1], values[3]);
      });
    } else if (args.first) {
      with_activation<false>(args.activation, [&](auto activate) {
#pragma unroll
        for (float& value : values) value = activate(value, 0.0F);
      });
    }
    const float factor = args.first ? gpu::early_factor(weight) : gpu::late_factor(weight);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = weights.first_column(tile, half) + gpu::lane_index() / 4 * 2;
      if (first >= weights.n || (half == 1 && weights.gated())) break;
      const float low = values[2 * half] * factor;
      const float high = values[2 * half + 1] * factor;
      *reinterpret_cast<std::uint32_t*>(args.out.row(slot).data + 2 * first) =
          args.out.dtype == DType::kFloat16 ? gpu::pack<DType::kFloat16>(low, high)
                                            : gpu::pack<DType::kBFloat16>(low, high);
    }
  }
  __syncwarp();
}

}  // namespace tokenyard::stream_k
