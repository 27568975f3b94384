// Which part of an FP8 tile each warp holds. Its main loop, its epilogue and its sinks must agree on that.
#pragma once

#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// A thread's accumulators for 128 weight rows, in the order of Wgmma.
using HalfAcc = float[kHalfWeights / 2];

__device__ inline int consumer_warp() { return gpu::warp_index() - kWarpgroup / gpu::kWarp; }

// A thread holds two of its warp's 16 rows, for h = 0 and h = 1.
__device__ inline int row_in_warp(int h) { return 8 * h + gpu::lane_index() / 4; }

// With a gate, a tile's two halves are the gate and the up projection of the same columns.
template <bool kGated>
struct Fp8Tile {
  // The first output column of one half.
  __device__ static int first_column(const Tile& tile, int half) {
    return (kGated ? tile.column : 2 * tile.column + half) * kHalfWeights;
  }

  // With rows for only one consumer, each takes one half of the weights instead, unless a gate ties the two.
  __device__ static bool takes_one_half(const GemmArgs& args, const Tile& tile) {
    return !kGated && !args.split && tile.rows <= kWgmmaM;
  }

  // The warp's first row in the tile.
  __device__ static int warp_row(const GemmArgs& args, const Tile& tile) {
    return consumer_warp() * kRowUnit & (takes_one_half(args, tile) ? kWgmmaM - 1 : 2 * kWgmmaM - 1);
  }
};

// Where a warp's HalfAcc belongs in the result.
struct HalfPlace {
  RowSpan rows;  // Up to 16.
  int column;
  const float (&weights)[2];  // Of this thread's two rows. The sink applies them.
};

}  // namespace tokenyard::sm90
