// Prefix sums over a block's threads.
#pragma once

#include "core/cuda/device.cuh"

namespace tokenyard::gpu {

struct BlockSum {
  int before;  // Over the threads below this one.
  int total;
};

// The whole block calls it, once in a kernel.
__device__ inline BlockSum block_sum(int value) {
  __shared__ int warp_totals[kWarp];
  const int lane = lane_index();
  const int warp = warp_index();
  const int in_warp = inclusive_warp_sum(value);
  if (lane == kWarp - 1) warp_totals[warp] = in_warp;
  __syncthreads();
  const auto over_warps = [&](int warps) {
    return static_cast<int>(__reduce_add_sync(kAllLanes, lane < warps ? warp_totals[lane] : 0));
  };
  return {in_warp - value + over_warps(warp), over_warps(static_cast<int>(blockDim.x) / kWarp)};
}

}  // namespace tokenyard::gpu
