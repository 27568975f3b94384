// The persistent, warp-specialised grouped GEMM. One warp schedules, one or two load, and the consumers,
// which are warpgroups, multiply and store.
//
// A Gemm says what is particular to a format: its kTile, how it cuts a tile, how it loads weights, any
// Scales, any way to permute_rows rows, and its Consumer.
#pragma once

#include "gemm/sm90/wgmma.cuh"
// After wgmma.cuh, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include "gemm/common/cuda/padding.cuh"
#include "gemm/tma/producer.cuh"

namespace tokenyard::sm90 {

template <class Gemm>
__device__ __forceinline__ void consume_tiles(const GemmArgs& args, int index) {
  gpu::await_previous_kernel();
  if (args.pdl_role == PdlRole::kPrimary) gpu::let_next_kernel_start();
  Pipeline pipeline(args, Gemm::kTile.permuted);
  typename Gemm::Consumer consumer(args, index);
  for (;;) {
    pipeline.await_full();
    const Tile tile = uniform(pipeline.tile());
    if (tile.rows == 0) break;
    consumer.multiply(pipeline, tile);
    consumer.store(tile);
  }
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
}

// None of these depends on the kernel before, and each would otherwise be a miss on the way to the first
// tile.
__device__ inline void prefetch_arguments(const GemmArgs& args, int weight_maps) {
  const int lane = gpu::lane_index();
  if (lane < weight_maps) cute::prefetch_tma_descriptor(&args.weights[lane]);
  if (lane < kRowBoxes && 8 << lane <= args.tiling.max_rows) cute::prefetch_tma_descriptor(&args.rows[lane]);
  if (lane < 2) cute::prefetch_tma_descriptor(&args.out[lane]);
}

// The scheduler's warp is free from the start of its cluster's last tile, when the zeros can stay in L2. If
// tiles are claimed it is free too late for that to overlap, so a spare warp does it at once.
template <class Gemm>
__device__ __forceinline__ void zero_padding(const GemmArgs& args, int warp) {
  const bool at_once = args.counter != nullptr && !Gemm::kTile.permuted;
  if (at_once ? warp != 3 : warp != 2 || block_in_cluster(args) != 0) return;
  gpu::await_previous_kernel();
  const int shift = at_once ? 0 : args.tiling.cluster - 1;
  gpu::zero_padding_rows(args.list, args.epilogue, static_cast<int>(blockIdx.x >> shift),
                         static_cast<int>(gridDim.x >> shift));
}

template <class Gemm, class Args = GemmArgs>
__global__ void __launch_bounds__(Gemm::kTile.threads(), 1) grouped_gemm(const __grid_constant__ Args args) {
  constexpr int kConsumers = Gemm::kTile.consumers;
  constexpr int kLoaderRegisters =
      512 / (1 + kConsumers) / 8 * 8 * (1 + kConsumers) - kConsumers * Gemm::kConsumerRegisters;
  const int warp = gpu::warp_index();
  if (warp == 0) init_barriers(args, Gemm::kTile.producers(), kConsumers);
  Scheduler<Gemm> scheduler(args);
  const bool schedules = warp == 2 && block_in_cluster(args) == 0;
  if (schedules) scheduler.find_first();
  if (warp == 3) prefetch_arguments(args, Gemm::kWeightMaps);
  if (args.tiling.cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();

  if (warp < kWarpgroup / gpu::kWarp) {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (schedules) scheduler.run();
    if (warp == 0) load_operands<Gemm>(args);
    if constexpr (Gemm::kTile.producers() == 2) {
      if (warp == 1) load_scales<Gemm>(args);
    }
    if constexpr (Gemm::kTile.permuted) {
      if (warp % 2 == 1) run_permuter<Gemm>(args, warp / 2);
    }
    // Last, or ptxas would no longer know that the loaders' warps are converged, and slow their loops.
    if constexpr (Gemm::kMayZeroPadding) {
      if (args.epilogue.zero_padding) zero_padding<Gemm>(args, warp);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Gemm::kConsumerRegisters>();
    consume_tiles<Gemm>(args, warp * gpu::kWarp / kWarpgroup - 1);
  }
}

}  // namespace tokenyard::sm90
