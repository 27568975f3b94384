// Hopper's persistent, warp-specialised grouped GEMM. It gives each warp its role, and its four parts do the
// rest: see tma/concepts.cuh.
//
//   warp 0        the producer: loads weights and rows by TMA
//   warp 1        loads scales, and repacked weights with them
//   warp 2        the scheduler
//   warp 3        prefetches tensor maps, and gathers rows or zeroes padding
//   the others    the consumers, a warpgroup each: main loop, epilogue and row sink
#pragma once

#include "gemm/sm90/wgmma.cuh"
// After wgmma.cuh, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include "gemm/common/cuda/padding.cuh"
#include "gemm/sm90/pipeline.cuh"
#include "gemm/tma/concepts.cuh"
#include "gemm/tma/gather.cuh"
#include "gemm/tma/producer.cuh"
#include "gemm/tma/row_source.cuh"

namespace tokenyard::sm90 {

// The contiguous rows, in the stages that `Loop` reads.
template <class Loop>
using RowsFor = tma::ContiguousRows<GemmArgs, Loop::kTile.k, Loop::kTile.row_lines>;

// One warpgroup's three parts, and the accumulators that pass between them.
template <class Loop, class Epilogue, class Sink>
class Consumer {
 public:
  __device__ Consumer(const GemmArgs& args, int index)
      : loop_(args, index), epilogue_(args, index), sink_(args, index) {}

  __device__ __forceinline__ void multiply(Pipeline& pipeline, const Tile& tile) {
    epilogue_.begin(tile);
    loop_.multiply(pipeline, tile, acc_);
  }

  __device__ __forceinline__ void store(const Tile& tile) { epilogue_.finish(acc_, tile, sink_); }

 private:
  Loop loop_;
  Epilogue epilogue_;
  Sink sink_;
  typename Loop::Acc acc_ = {};
};

template <class Loop, class Epilogue, class Sink>
__device__ __forceinline__ void run_consumer(const GemmArgs& args, int index) {
  // With the primary's progress to go by, a full stage says that a tile may start.
  if (args.progress.a_row == 0) gpu::await_previous_kernel();
  if (args.starts_next_kernel) gpu::let_next_kernel_start();
  Pipeline pipeline(args);
  Consumer<Loop, Epilogue, Sink> consumer(args, index);
  for (;;) {
    pipeline.await_full();
    const Tile tile = tma::uniform(pipeline.tile());
    if (tile.rows == 0) break;
    consumer.multiply(pipeline, tile);
    consumer.store(tile);
    if constexpr (Loop::kCanBePrimary) tma::report_progress(args, tile);
  }
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
  // Whatever waits for this kernel has then waited for the one before it too.
  gpu::await_previous_kernel();
}

// None of these depends on the kernel before, and each would otherwise be a cache miss on the way to the
// first tile.
template <class Source>
__device__ void prefetch_tensor_maps(const GemmArgs& args, int weight_maps) {
  const int lane = gpu::lane_index();
  if (lane < weight_maps) cute::prefetch_tma_descriptor(&args.weights[lane]);
  Source::prefetch(args);
  if (lane < 2) cute::prefetch_tma_descriptor(&args.out[lane]);
}

// The scheduler's warp is free from the start of its cluster's last tile, when the zeros can stay in L2. With
// a tile counter it is free too late for that to overlap, so a spare warp does it at once.
__device__ __forceinline__ void zero_padding(const GemmArgs& args, int warp) {
  const bool at_once = args.counter != nullptr;
  if (at_once ? warp != 3 : warp != 2 || tma::block_in_cluster(args) != 0) return;
  gpu::await_previous_kernel();
  const int shift = at_once ? 0 : args.tiling.cluster - 1;
  gpu::zero_padding_rows(args.list, args.epilogue, static_cast<int>(blockIdx.x >> shift),
                         static_cast<int>(gridDim.x >> shift));
}

// `Args` may extend GemmArgs, for an epilogue that needs more.
template <class Source, class Loop, class Epilogue, class Sink, std::derived_from<GemmArgs> Args = GemmArgs>
  requires tma::Gemm<GemmArgs, Source, Loop, Epilogue, Sink>
__global__ void __launch_bounds__(Loop::kTile.threads(), 1) grouped_gemm(const __grid_constant__ Args args) {
  constexpr int kConsumers = Loop::kTile.consumers;
  constexpr int kProducerRegisters =
      512 / (1 + kConsumers) / 8 * 8 * (1 + kConsumers) - kConsumers * Loop::kConsumerRegisters;
  const int warp = gpu::warp_index();
  if (warp == 0) tma::init_barriers(args, tma::producer_warps<Loop>(args), kConsumers);
  tma::Scheduler<GemmArgs, Loop> scheduler(args);
  const bool schedules = warp == 2 && tma::block_in_cluster(args) == 0;
  if (schedules) scheduler.find_first();
  if (warp == 3) prefetch_tensor_maps<Source>(args, Loop::kWeightMaps);
  if (args.tiling.cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();

  if (warp < kWarpgroup / gpu::kWarp) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (schedules) scheduler.run();
    if (warp == 0) tma::run_producer<GemmArgs, Source, Loop>(args);
    if constexpr (Loop::kTile.producers() == 2) {
      if (warp == 1) tma::run_scale_producer<GemmArgs, Loop>(args);
    }
    if constexpr (Loop::kCanBePrimary) {
      if (warp == 3 && args.gather.indices != nullptr) tma::run_gather_producer<GemmArgs, Loop>(args);
    }
    // Last, or ptxas would no longer know that the producers' warps are converged, and slow their loops.
    if constexpr (Sink::kCanZeroPadding) {
      if (args.epilogue.zero_padding) zero_padding(args, warp);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Loop::kConsumerRegisters>();
    run_consumer<Loop, Epilogue, Sink>(args, warp * gpu::kWarp / kWarpgroup - 1);
  }
}

}  // namespace tokenyard::sm90
