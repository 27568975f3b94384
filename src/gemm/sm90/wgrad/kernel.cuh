// Hopper's weight gradient. A block sums one tile of the result over all its group's rows, so nothing is
// reduced between blocks. One warp loads, and two warpgroups take 64 lines of the tile each. A cluster's
// blocks take tiles one below the other, and share the right operand.
#pragma once

#include "gemm/sm90/wgmma.cuh"
// After wgmma.cuh, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/common/gradient_passes.h"
#include "gemm/tma/cache_hints.cuh"
#include "gemm/tma/pipeline.cuh"
#include "gemm/tma/tensor_map.h"

namespace tokenyard::sm90::wgrad {

using tma::block_in_cluster;
using tma::kBothBlocks;
using tma::kEvictNormal;
using tma::Pipeline;

// A warp's results leave through shared memory, where it has two buffers of 16 lines.
inline constexpr int kStagingLines = 16;
inline constexpr int kStagingBytes = kStagingLines * kLineBytes;

// Each main loop's Args adds its operands, and the stages and stage_bytes that a Pipeline takes.
struct WgradArgs {
  static constexpr int kSharedBytes = sm90::kSharedBytes;
  static constexpr int first_stage = kConsumers * kWarpgroup / gpu::kWarp * 2 * kStagingBytes;
  Tiling tiling;
  GroupList list;
  int tiles;  // Of a group, in clusters.
  bool float_out;
  bool accumulate;
  CUtensorMap out;
};

using Acc = float[kTileColumns / 2];

struct WgradTile {
  int group;
  int line;
  int column;
  RowSpan rows;
  int first_block;  // How many blocks of kColumnBlock rows the groups before it have.
};

// Knows a format of operands: how many stages a tile takes, how to load one, and how to multiply them all.
template <class Loop>
concept MainLoop = std::derived_from<typename Loop::Args, WgradArgs> &&
                   requires(const typename Loop::Args& args, const WgradTile& tile,
                            Pipeline<typename Loop::Args>& pipeline, int step, int warp, Acc& acc) {
                     { Loop::steps(args, tile) } -> std::same_as<int>;
                     Loop::load_stage(args, tile, step, pipeline);
                     Loop::multiply(args, pipeline, tile, warp, acc);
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

template <MainLoop Loop>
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

// Sends a warp's accumulators, kColumns at a time. stage(acc, staging) writes them. TMA cuts them at the
// result's edges.
template <int kColumns, class Stage>
__device__ __forceinline__ void store_staged(const WgradArgs& args, const WgradTile& tile, int warp,
                                             const Acc& acc, Stage stage) {
#pragma unroll
  for (int first = 0; first < kTileColumns; first += kColumns) {
    std::byte* staging = gpu::shared_memory() + (warp * 2 + first / kColumns % 2) * kStagingBytes;
    if (gpu::lane_index() == 0) cute::tma_store_wait<1>();
    __syncwarp();
    stage(&acc[first / 2], staging);
    cute::tma_store_fence();
    __syncwarp();
    if (gpu::lane_index() != 0) continue;
    const int line = tile.line + warp * kStagingLines;
    // Each element is added to once, so the sum's order is fixed.
    if (args.accumulate) {
      cute::SM90_TMA_REDUCE_ADD_3D::copy(&args.out, staging, tile.column + first, line, tile.group);
    } else {
      // The result would otherwise push the operands out of L2.
      asm volatile(
          "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], "
          "%5;" ::"l"(&args.out),
          "r"(gpu::shared_address(staging)), "r"(tile.column + first), "r"(line), "r"(tile.group),
          "l"(tma::kEvictFirst)
          : "memory");
    }
    cute::tma_store_arrive();
  }
}

template <DType kType>
__device__ __forceinline__ void store(const WgradArgs& args, const WgradTile& tile, int warp,
                                      const Acc& acc) {
  const int lane = gpu::lane_index();
  if (args.float_out) {
    return store_staged<32>(args, tile, warp, acc, [&](const float* from, std::byte* staging) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        std::byte* to =
            staging + gpu::swizzled(i % 2 * 8 + lane / 4, i / 2 * 2 + lane / 2 % 2) + lane % 2 * 8;
        *reinterpret_cast<float2*>(to) = {from[2 * i], from[2 * i + 1]};
      }
    });
  }
  store_staged<64>(args, tile, warp, acc, [&](const float* from, std::byte* staging) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int offset) {
        return gpu::pack<kType>(from[8 * i + offset], from[8 * i + offset + 1]);
      };
      auto& to = *reinterpret_cast<cute::uint128_t*>(staging + gpu::swizzled(lane % 16, 2 * i + lane / 16));
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6), to);
    }
  });
}

// A 16-bit result has type kOut.
template <MainLoop Loop, DType kOut>
__global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)
    weight_gradient(const __grid_constant__ typename Loop::Args args) {
  static_assert(Loop::Args::first_stage + Loop::Args::stages * Loop::Args::stage_bytes <= kBufferBytes);
  constexpr int kGroupWarps = kWarpgroup / gpu::kWarp;
  const int warp = gpu::warp_index() - kGroupWarps;  // Among the consumers'.
  if (warp == 0) tma::init_barriers(args, 1, kConsumers);
  if (args.tiling.cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();
  gpu::await_previous_kernel();

  if (warp < 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == -kGroupWarps) load<Loop>(args);
    return;
  }
  cutlass::arch::warpgroup_reg_alloc<232>();
  Pipeline pipeline(args);
  Acc acc = {};
  for_each_wgrad_tile(args, [&](const WgradTile& tile) {
    Loop::multiply(args, pipeline, tile, warp, acc);
    store<kOut>(args, tile, warp, acc);
  });
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
}

inline WgradArgs common_args(const WgradProblem& problem, const KernelPlan& plan) {
  const Tensor& out = problem.out;
  const int down = ceil_div(static_cast<int>(out.shape[1]), kTileLines);
  const int across = plan.tiles.column_clusters;
  const int cluster = plan.tiles.cluster;
  return {.tiling = {kTileLines, across, cluster},
          .list = {problem.groups, problem.left.shape[0]},
          .tiles = ceil_div(down, cluster) * across,
          .float_out = out.dtype == DType::kFloat32,
          .accumulate = problem.accumulate,
          .out = tma::tensor_map(out, L2Promotion::k256Bytes,
                                 {{out.shape[2], 1, kLineBytes / size_of(out.dtype)},
                                  {out.shape[1], out.strides[1], kStagingLines},
                                  {out.shape[0], out.strides[0], 1}})};
}

inline gpu::Grid grid_for(const WgradArgs& args, const gpu::Queue& queue) {
  const int cluster = args.tiling.cluster;
  return {queue.sms / cluster * cluster, (1 + kConsumers) * kWarpgroup, kSharedBytes, cluster};
}

}  // namespace tokenyard::sm90::wgrad
