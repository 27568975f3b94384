// Hopper's weight gradient. A block sums one tile of the result over all its group's rows, so nothing is
// reduced between blocks. One warp loads, and two warpgroups take 64 lines of the tile each. A cluster's
// blocks take tiles one below the other, and share the right operand.
//
// An Operands says what is particular to a format: its Args, a WgradTile's steps(), load_stage() and
// multiply().
#pragma once

#include "gemm/sm90/wgmma.cuh"
// After wgmma.cuh, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>

#include "gemm/common/gradient_passes.h"
#include "gemm/sm90/tuning.h"
#include "gemm/tma/producer.cuh"

namespace tokenyard::sm90::wgrad {

inline constexpr int kConsumers = 2;
inline constexpr int kTileLines = kConsumers * kWgmmaM;
inline constexpr int kTileColumns = 256;

// A warp's results leave in patches of 16 lines, and it has room for two.
inline constexpr int kStagingLines = 16;
inline constexpr int kStagingBytes = kStagingLines * kLineBytes;

// An Operands::Args adds the stages and stage_bytes that Ring takes.
struct WgradArgs {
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

__device__ inline int block_in_cluster(const WgradArgs& args) {
  return static_cast<int>(blockIdx.x) & (args.tiling.cluster - 1);
}

// A group's tiles all take the same time, so dealing them in turn keeps the blocks together.
template <class Body>
__device__ __forceinline__ void for_each_wgrad_tile(const WgradArgs& args, Body body) {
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

template <class Operands>
__device__ void load(const typename Operands::Args& args) {
  Ring ring(args);
  for_each_wgrad_tile(args, [&](const WgradTile& tile) {
    const int steps = Operands::steps(args, tile);
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.await_empty();
      if (cute::elect_one_sync()) Operands::load_stage(args, tile, step, ring);
      __syncwarp();
    }
  });
  // Stay until every stage is released: the other block's warps arrive on barriers in here.
  for (int stage = 0; stage < args.stages; ++stage, ring.advance()) ring.await_empty();
}

// Sends a warp's sums, kColumns at a time. stage(sums, patch) writes them. TMA cuts them at the result's
// edges.
template <int kColumns, class Stage>
__device__ __forceinline__ void store_staged(const WgradArgs& args, const WgradTile& tile, int warp,
                                             const Acc& acc, Stage stage) {
#pragma unroll
  for (int first = 0; first < kTileColumns; first += kColumns) {
    std::byte* staging = storage().buffers + (warp * 2 + first / kColumns % 2) * kStagingBytes;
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
          "l"(kEvictFirst)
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

template <class Operands, DType kType>
__global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)
    weight_gradient(const __grid_constant__ typename Operands::Args args) {
  static_assert(Operands::Args::first_stage + Operands::Args::stages * Operands::Args::stage_bytes <=
                kBufferBytes);
  constexpr int kGroupWarps = kWarpgroup / gpu::kWarp;
  const int warp = gpu::warp_index() - kGroupWarps;  // Among the consumers'.
  if (warp == 0) init_barriers(args, 1, kConsumers);
  if (args.tiling.cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();
  gpu::await_previous_kernel();

  if (warp < 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == -kGroupWarps) load<Operands>(args);
    return;
  }
  cutlass::arch::warpgroup_reg_alloc<232>();
  Ring ring(args);
  Acc acc = {};
  for_each_wgrad_tile(args, [&](const WgradTile& tile) {
    Operands::multiply(args, ring, tile, warp, acc);
    store<kType>(args, tile, warp, acc);
  });
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
}

inline WgradArgs common_args(const WgradProblem& problem, const gpu::Queue& queue) {
  const Tensor& out = problem.out;
  const int down = ceil_div(static_cast<int>(out.shape[1]), kTileLines);
  const int across = ceil_div(static_cast<int>(out.shape[2]), kTileColumns);
  // With few rows a tile is all stores, and blocks that share their loads only wait for each other.
  const bool paired = expected_rows(problem.groups, problem.left.shape[0]) > kFewRows;
  const int cluster = paired && down > 1 && queue.sms > 1 ? 2 : 1;
  return {.tiling = {kTileLines, across, cluster},
          .list = {problem.groups, problem.left.shape[0]},
          .tiles = ceil_div(down, cluster) * across,
          .float_out = out.dtype == DType::kFloat32,
          .accumulate = problem.accumulate,
          .out = tensor_map(out, L2Promotion::k256Bytes,
                            {{out.shape[2], 1, kLineBytes / size_of(out.dtype)},
                             {out.shape[1], out.strides[1], kStagingLines},
                             {out.shape[0], out.strides[0], 1}})};
}

inline gpu::Grid grid_for(const WgradArgs& args, const gpu::Queue& queue) {
  const int cluster = args.tiling.cluster;
  return {queue.sms / cluster * cluster, (1 + kConsumers) * kWarpgroup, kSharedBytes, cluster};
}

}  // namespace tokenyard::sm90::wgrad
