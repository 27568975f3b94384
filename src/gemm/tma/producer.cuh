// The producer warps. One fills the stages with weights and rows, and another adds their scales, which may
// lie in ways that TMA cannot read. Repacked weights come with their scales. gather.cuh has a third warp.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/tma/concepts.cuh"
#include "gemm/tma/progress.cuh"
#include "gemm/tma/scheduler.cuh"

namespace tokenyard::tma {

template <class Loop, class Args>
__device__ int producer_warps(const Args& args) {
  return Loop::kTile.producers() + (Loop::kCanBePrimary && args.gather.indices != nullptr ? 1 : 0);
}

// Fills the empty ring with a first tile's weights, and returns for how many steps.
template <class Args, MainLoop<Args> Loop>
__device__ int load_weights_early(const Args& args, const Tile& tile) {
  const int steps = min(args.stages, args.k_steps);
  Pipeline<Args> pipeline(args);
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    if (cute::elect_one_sync()) {
      pipeline.full().expect_transaction(Loop::kTile.weight_bytes());
      Loop::load_weights(args, tile, step, &gpu::in_shared<std::byte>(pipeline.operands()),
                         pipeline.barrier());
    }
    __syncwarp();
  }
  return steps;
}

template <SchedulerArgs Args, RowSource<Args> Source, MainLoop<Args> Loop>
__device__ void run_producer(const Args& args) {
  constexpr TileConfig kTile = Loop::kTile;
  Pipeline<Args> pipeline(args);
  TileReceiver<Args> tiles(args);
  Tile tile{};
  bool more = tiles.take(tile);
  // Only a secondary kernel's rows come from its primary, so its first weights need not wait.
  int early = more && !kTile.repacked && args.pdl_role == PdlRole::kSecondary
                  ? load_weights_early<Args, Loop>(args, tile)
                  : 0;
  const bool gathers = Loop::kCanBePrimary && args.gather.indices != nullptr;
  RowsGate gate;
  for (; more; more = tiles.take(tile), early = 0) {
    gate.pass(args, tile);
    const Source rows(args, tile);
    const int row_bytes = gathers ? 0 : rows.bytes();
    for (int step = 0; step < args.k_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      if constexpr (ScaledRowSource<Source, Args>) pipeline.expect_copies(rows.load_scales(pipeline, step));
      if (cute::elect_one_sync()) {
        if (step == 0) pipeline.tile() = tile;
        std::byte* to = &gpu::in_shared<std::byte>(pipeline.operands());
        const bool weights = !kTile.repacked && step >= early;
        pipeline.full().arrive_and_expect_tx((weights ? kTile.weight_bytes() : 0) + row_bytes);
        if (weights) Loop::load_weights(args, tile, step, to, pipeline.barrier());
        if (!gathers) rows.load(args, tile, step, to + kTile.weight_bytes(), pipeline.barrier());
      }
      tiles.at_step(step);
      __syncwarp();
    }
  }

  if constexpr (ScaledRowSource<Source, Args>) {
    gpu::commit_copies();
    gpu::await_copies<0>();
  }

  // Post the end, for all the producers. In a cluster, stay until every stage is released: the other block's
  // warps arrive on barriers in here.
  for (int stage = 0; stage < (args.tiling.cluster > 1 ? args.stages : 1); ++stage, pipeline.advance()) {
    pipeline.await_empty();
    if (stage == 0 && cute::elect_one_sync()) {
      pipeline.tile() = {};
      for (int producer = 0; producer < producer_warps<Loop>(args); ++producer)
        pipeline.full().arrive_and_expect_tx(0);
    }
    __syncwarp();
  }
}

template <SchedulerArgs Args, MainLoop<Args> Loop>
__device__ void run_scale_producer(const Args& args) {
  Pipeline<Args> pipeline(args);
  TileReceiver<Args> tiles(args);
  RowsGate gate;
  typename Loop::Scales scales;
  for (Tile tile{}; tiles.take(tile);) {
    if (args.pdl_role != PdlRole::kSecondary || Loop::kTile.loads_row_scales) gate.pass(args, tile);
    scales.begin(args, tile);
    for (int step = 0; step < args.k_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      pipeline.arrive_after_copies(scales.load(args, pipeline, step));
      tiles.at_step(step);
    }
  }
  gpu::commit_copies();
  gpu::await_copies<0>();
}

}  // namespace tokenyard::tma
