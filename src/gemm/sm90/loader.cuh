// The loader warp: it walks this block's tiles and fills the stages by TMA.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/sm90/pipeline.cuh"
#include "gemm/sm90/tile_queue.cuh"

namespace tokenyard::sm90 {

inline constexpr auto kCacheHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

template <WeightLayout kLayout>
__device__ void load_weights(const GemmArgs& args, const Tile& tile, int k, std::byte* to,
                             std::uint64_t* barrier) {
  const int column = tile.column * tile_columns(kLayout);
  if constexpr (kLayout == WeightLayout::kGated) {
    cute::SM90_TMA_LOAD_5D::copy(&args.weights, barrier, kCacheHint, to, k, 0, 0, column / 8, tile.group);
  } else if constexpr (kLayout == WeightLayout::kPlain) {
    cute::SM90_TMA_LOAD_3D::copy(&args.weights, barrier, kCacheHint, to, k, column, tile.group);
  } else {
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      cute::SM90_TMA_LOAD_3D::copy(&args.weights, barrier, kCacheHint,
                                   to + consumer * kWeightBytes / kConsumers,
                                   column + consumer * kTileWeights / kConsumers, k, tile.group);
    }
  }
}

// Loads `count` rows, a multiple of 8, into every block of the cluster.
__device__ inline void load_rows(const GemmArgs& args, int row, int count, int k, std::byte* to,
                                 std::uint64_t* barrier) {
#pragma unroll
  for (int box = kRowBoxes - 1; box >= 0; --box) {
    const int rows = 8 << box;
    if ((count & rows) == 0) continue;
    if (args.cluster == 1) {
      cute::SM90_TMA_LOAD_2D::copy(&args.rows[box], barrier, kCacheHint, to, k, row);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&args.rows[box], barrier, 0b11, kCacheHint, to, k, row);
    }
    row += rows;
    to += rows * kLineBytes;
  }
}

template <WeightLayout kLayout>
__device__ void load_tiles(const GemmArgs& args) {
  const int block = static_cast<int>(blockIdx.x);
  const int member = block % args.cluster;
  const int clusters = static_cast<int>(gridDim.x) / args.cluster;
  Pipeline pipeline(args);
  TileQueue queue(args.list, args.tiling);
  Tile tile{};
  for (std::int64_t number = block / args.cluster; queue.find(number, tile); number += clusters) {
    tile.column = tile.column * args.cluster + member;
    const int rows = round_up(tile.rows, kRowUnit);
    const int share = rows / args.cluster;
    for (int step = 0; step < args.depth_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      if (cute::elect_one_sync()) {
        if (step == 0) pipeline.tile() = tile;
        pipeline.full().arrive_and_expect_tx(kWeightBytes + rows * kLineBytes);
        auto* barrier = reinterpret_cast<std::uint64_t*>(&pipeline.full());
        load_weights<kLayout>(args, tile, step * kTileDepth, pipeline.weights(), barrier);
        load_rows(args, tile.first_row + member * share, share, step * kTileDepth,
                  pipeline.rows() + member * share * kLineBytes, barrier);
      }
      __syncwarp();
    }
  }

  // Post the end. Then stay until every stage is released: the other block's warps arrive on barriers in
  // here.
  for (int stage = 0; stage < args.stages; ++stage, pipeline.advance()) {
    pipeline.await_empty();
    if (stage == 0 && cute::elect_one_sync()) {
      pipeline.tile().rows = 0;
      pipeline.full().arrive_and_expect_tx(0);
    }
    __syncwarp();
  }
}

}  // namespace tokenyard::sm90
