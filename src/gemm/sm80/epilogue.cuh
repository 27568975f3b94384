// The portable GEMM's Epilogue. A warp's accumulators pass through shared memory 16 rows at a time, so that a
// lane finishes 8 neighbouring values at a time.
#pragma once

#include "formats/cuda/vec8.cuh"
#include "gemm/common/activate.h"
#include "gemm/sm80/concepts.cuh"

namespace tokenyard::sm80 {

using Staging = float[16][kWarpSide + 8];

// The biased accumulators of one row and 8 columns, of the gate or the up projection.
template <DType kType>
__device__ void read_acc(const GemmArgs& args, const float* from, int part, int group, int row, int column,
                         gpu::Vec8& values) {
  const gpu::EpilogueArgs& epilogue = args.epilogue;
  const float bias_weight = epilogue.weighs_bias() ? epilogue.early_weight_of<kType>(row) : 1.0F;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = reinterpret_cast<const float*>(__builtin_assume_aligned(from, 16))[i];
  if (!epilogue.bias[part] && !args.weights[part].planes.of[kOuter]) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int own = min(column + i, epilogue.n - 1);
    values[i] *= args.weights[part].outer(group, own);
    if (epilogue.bias[part]) values[i] = fmaf(bias_weight, epilogue.bias[part].real(group, own), values[i]);
  }
}

template <DType kType, class Sink>
__device__ __noinline__ void store_staged(const GemmArgs& args, const Staging& staging, int group,
                                          int first_row, int rows, int first_column) {
  const gpu::EpilogueArgs& epilogue = args.epilogue;
  const int vec8_bits = epilogue.gated ? 2 : 3;
  for (int index = gpu::lane_index(); index >> vec8_bits < rows; index += gpu::kWarp) {
    const int row = first_row + (index >> vec8_bits);
    const int offset = (index & ((1 << vec8_bits) - 1)) * 8;
    const int column = first_column + offset;
    if (column >= epilogue.n) continue;
    const float* from = &staging[index >> vec8_bits][offset];
    gpu::Vec8 values;
    gpu::Vec8 up = {};
    read_acc<kType>(args, from, 0, group, row, column, values);
    const auto apply = [&](auto activate) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = activate(values[i], up[i]);
    };
    if (epilogue.gated) {
      read_acc<kType>(args, from + kWarpSide / 2, 1, group, row, column, up);
      with_activation<true>(epilogue.activation, apply);
    } else if (epilogue.activated) {
      with_activation<false>(epilogue.activation, apply);
    }
    if (const bool late = epilogue.weighs_late<kType>(); late || epilogue.weighs_results()) {
      const float weight = late ? epilogue.late_weight_of(row) : epilogue.early_weight_of<kType>(row);
#pragma unroll
      for (float& value : values) value *= weight;
    }
    Sink(args).store(values, {row, column});
  }
}

// `kType` is the kernel's narrower_type().
template <DType kType>
struct ForwardEpilogue {
  template <Vec8Sink Sink>
  __device__ __forceinline__ static void finish(const GemmArgs& args, const Tile& tile, int row,
                                                int weight_row, const Acc& acc) {
    Staging& staging = reinterpret_cast<Staging*>(gpu::shared_memory())[gpu::warp_index()];
    const int lane = gpu::lane_index();
#pragma unroll
    for (int m = 0; m < kWarpSide / 16; ++m, row += 16) {
      if (row >= tile.rows) break;
#pragma unroll
      for (int i = 0; i < kWarpSide / 4; ++i) {
        const float* pair = &acc[m][i / 2][i % 2 * 2];
        *reinterpret_cast<float2*>(&staging[i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2]) = {pair[0],
                                                                                                pair[1]};
      }
      __syncwarp();
      store_staged<kType, Sink>(args, staging, tile.group, tile.first_row + row, min(16, tile.rows - row),
                                args.column_of(tile, weight_row));
      __syncwarp();
    }
  }
};

}  // namespace tokenyard::sm80
