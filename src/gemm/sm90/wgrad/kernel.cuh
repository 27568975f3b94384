// Hopper's weight gradient. A block sums one tile of the result over all its group's rows, so nothing is
// reduced between blocks. One warp loads, and two warpgroups take 64 lines of the tile each. A cluster's
// blocks take tiles one below the other, and share the right operand.
#pragma once

#include "gemm/sm90/wgrad/store.cuh"
// After that, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include "gemm/common/gradient_passes.h"
#include "gemm/tma/tensor_map.h"

namespace tokenyard::sm90::wgrad {

// Knows a format of operands: how many stages a tile takes, how to load one, and how to multiply them all.
// If it has kGatheringWarps, those run its gather().
template <class Loop, DType kOut>
concept MainLoop =
    std::derived_from<typename Loop::Args, WgradArgs> &&
    requires(const typename Loop::Args& args, const WgradTile& tile, Pipeline<typename Loop::Args>& pipeline,
             int step, int warp, Acc& acc, Results<Loop, kOut>& results) {
      { Loop::steps(args, tile) } -> std::same_as<int>;
      Loop::load_stage(args, tile, step, pipeline);
      // With kHoldsResults, it flushes those of the last tile.
      Loop::multiply(args, pipeline, tile, warp, acc, results);
    };

// A group's tiles all take the same time, so giving them out round-robin keeps the blocks together.
template <class Args, class Body>
__device__ __forceinline__ void for_each_wgrad_tile(const Args& args, Body body) {
  const int cluster = args.tiling.cluster;
  const int clusters = static_cast<int>(gridDim.x) >> (cluster - 1);
  int number = static_cast<int>(blockIdx.x) >> (cluster - 1);
  for (int group = 0, blocks = 0; group < args.list.groups; ++group) {
    RowSpan rows = args.list.span(group);
    rows.count = __shfl_sync(gpu::kAllLanes, rows.count, 0);
    if (rows.count == 0 && args.accumulate) continue;
    for (; number < args.tiles; number += clusters) {
      body(WgradTile{group, (number / args.tiling.columns * cluster + block_in_cluster(args)) * kTileLines,
                     number % args.tiling.columns * kTileColumns, rows, blocks});
    }
    number -= args.tiles;
    blocks += ceil_div(rows.count, kColumnBlock);
  }
}

template <class Loop>
__device__ void load(const typename Loop::Args& args) {
  Pipeline pipeline(args);
  for_each_wgrad_tile(args, [&](const WgradTile& tile) {
    const int steps = Loop::steps(args, tile);
    for (int step = 0; step < steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      if (cute::elect_one_sync()) Loop::load_stage(args, tile, step, pipeline);
      __syncwarp();
    }
  });
  // Stay until every stage is released: the other block's warps arrive on barriers in here.
  for (int stage = 0; stage < args.stages; ++stage, pipeline.advance()) pipeline.await_empty();
}

// A 16-bit result has type kOut.
template <class Loop, DType kOut>
  requires MainLoop<Loop, kOut>
__global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)
    weight_gradient(const __grid_constant__ typename Loop::Args args) {
  static_assert(Loop::Args::first_stage + Loop::Args::stages * Loop::Args::stage_bytes <= kBufferBytes);
  constexpr int kGroupWarps = kWarpgroup / gpu::kWarp;
  const int warp = gpu::warp_index() - kGroupWarps;  // Among the consumers'.
  if (warp == 0) tma::init_barriers(args, 1 + Loop::kGatheringWarps, kConsumers);
  if (args.tiling.cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();
  gpu::await_previous_kernel();

  if (warp < 0) {
    cutlass::arch::warpgroup_reg_dealloc<(Loop::kGatheringWarps > 0 ? 56 : 40)>();
    if (warp == -kGroupWarps) load<Loop>(args);
    if constexpr (Loop::kGatheringWarps > 0) {
      if (warp >= -Loop::kGatheringWarps) Loop::gather(args, warp + Loop::kGatheringWarps);
    }
    constexpr int kSpareWarps = kGroupWarps - 1 - Loop::kGatheringWarps;
    if (const int spare = warp + kGroupWarps - 1; spare >= 0 && spare < kSpareWarps)
      sum_slots<kOut, Loop::kGatheringWarps ? 8 : 4>(args.sums, spare, kSpareWarps);
    return;
  }
  cutlass::arch::warpgroup_reg_alloc<(Loop::kGatheringWarps > 0 ? 224 : 232)>();
  Pipeline pipeline(args);
  Acc acc = {};
  Results<Loop, kOut> results(args, warp);
  for_each_wgrad_tile(args, [&](const WgradTile& tile) {
    Loop::multiply(args, pipeline, tile, warp, acc, results);
    results.store(tile, acc);
  });
  results.flush();
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
}

inline WgradArgs common_args(const WgradProblem& problem, const KernelPlan& plan) {
  const Tensor& out = problem.out;
  const bool transposed = problem.right.gathered.has_value();
  const int down = ceil_div(static_cast<int>(out.shape[transposed ? 2 : 1]), kTileLines);
  const int box_rows = transposed ? transposed_rows(size_of(out.dtype)) : kStagingLines;
  const int across = plan.tiles.column_clusters;
  const int cluster = plan.tiles.cluster;
  return {.tiling = {kTileLines, across, cluster},
          .list = {problem.groups, problem.left.shape[0]},
          .tiles = ceil_div(down, cluster) * across,
          .float_out = out.dtype == DType::kFloat32,
          .accumulate = problem.accumulate,
          .transposed = transposed,
          .sums = problem.sums ? SlotSumsArgs(*problem.sums) : SlotSumsArgs(),
          .out = tma::tensor_map(out, L2Promotion::k256Bytes,
                                 {{out.shape[2], 1, kLineBytes / size_of(out.dtype)},
                                  {out.shape[1], out.strides[1], box_rows},
                                  {out.shape[0], out.strides[0], 1}})};
}

inline gpu::Grid grid_for(const WgradArgs& args, const gpu::Queue& queue) {
  const int cluster = args.tiling.cluster;
  return {queue.sms / cluster * cluster, (1 + kConsumers) * kWarpgroup, kSharedBytes, cluster};
}

}  // namespace tokenyard::sm90::wgrad
