// The portable GEMM's MainLoop: a ring of stages that cp.async fills, and that ldmatrix and mma.sync read.
#pragma once

#include <cstdint>

#include "gemm/sm80/loader.cuh"
#include "gemm/sm80/mma.cuh"

namespace tokenyard::sm80 {

// One stage, for the warp's first kUnits × 16 rows.
template <DType kType, WeightLoad kLoad, int kUnits>
__device__ __forceinline__ void multiply_stage(Acc& acc, int stage, int row, int weight_row) {
  const int lane = gpu::lane_index();
  const std::uint32_t base = gpu::shared_address(gpu::shared_memory()) + stage * kStageBytes;
  const std::uint32_t weights = base + kRowsBytes + weight_row * 128;
#pragma unroll
  for (int k = 0; k < kTileK / 16; ++k) {
    std::uint32_t a[kUnits][4];
#pragma unroll
    for (int m = 0; m < kUnits; ++m)
      gpu::load_matrices(a[m], base + (row + m * 16) * 128 + gpu::swizzled(lane % 16, 2 * k + lane / 16));
#pragma unroll
    for (int n = 0; n < kWarpSide / 8; n += 2) {
      std::uint32_t b[4];
      if constexpr (kLoad == WeightLoad::kAlongN) {
        gpu::load_matrices<true>(b, weights + k * 16 * 128 + gpu::swizzled(lane % 16, n + lane / 16));
      } else {
        gpu::load_matrices(
            b, weights + n * 8 * 128 + gpu::swizzled(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kUnits; ++m) {
        mma<kType>(acc[m][n], a[m], b[0], b[1]);
        mma<kType>(acc[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Waits for this thread's part of the oldest stage that is loading.
__device__ inline void await_stage(int stages) {
  if (stages == 4) return gpu::await_copies<2>();
  stages == 3 ? gpu::await_copies<1>() : gpu::await_copies<0>();
}

// `kIn` is the rows' type, and that to which the weights are widened.
template <DType kIn, WeightLoad kLoad>
struct MmaLoop {
  template <RowSource Source>
  __device__ __forceinline__ static void multiply(const GemmArgs& args, const Tile& tile, int row,
                                                  int weight_row, Acc& acc) {
    const int steps = ceil_div(args.k, kTileK);
    const int ahead = args.stages - 1;
    Loader<Source, kIn, kLoad> loader(args, tile);
    // The first `ahead` rounds only load.
    int filling = 0;
#pragma unroll 1
    for (int step = -ahead; step < steps; ++step) {
      await_stage(args.stages);
      __syncthreads();
      const int next = step + ahead;
      const int stage = filling == ahead ? 0 : filling + 1;
      if (next < steps) loader.begin(next, filling);
      gpu::commit_copies();
      if (step >= 0 && tile.rows > row + 32) {
        multiply_stage<kIn, kLoad, 4>(acc, stage, row, weight_row);
      } else if (step >= 0 && tile.rows > row) {
        multiply_stage<kIn, kLoad, 2>(acc, stage, row, weight_row);
      }
      if (next < steps) loader.end(next, filling);
      filling = stage;
    }
  }
};

}  // namespace tokenyard::sm80
