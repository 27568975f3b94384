// The persistent, warp-specialised grouped GEMM. One warp loads, and two warpgroups multiply and store.
#pragma once

#include "gemm/sm90/multiply.cuh"
// After multiply.cuh, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/loader.cuh"

namespace tokenyard::sm90 {

inline constexpr int kLoaderRegisters = 56;
inline constexpr int kConsumerRegisters = 224;

template <DType kType, WeightLayout kLayout, class Epilogue>
__device__ __forceinline__ void consume_tiles(const GemmArgs& args, int consumer) {
  Pipeline pipeline(args);
  Epilogue epilogue(args, consumer);
  Sums sums = {};
  for (;;) {
    pipeline.await_full();
    Tile tile = pipeline.tile();
    tile.rows =
        __shfl_sync(gpu::kAllLanes, tile.rows, 0);  // So that the compiler knows that no branch diverges.
    if (tile.rows == 0) break;
    multiply<kType, kLayout>(args, pipeline, consumer, ceil_div(tile.rows, kRowUnit), sums);
    epilogue.store(sums, tile);
  }
  epilogue.finish();
}

template <DType kType, WeightLayout kLayout, class Epilogue = StoreRows<kType, kLayout>>
__global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ GemmArgs args) {
  const int warp = gpu::warp_index();
  if (threadIdx.x == 0) Pipeline(args).init_barriers();
  if (threadIdx.x == gpu::kWarp) cute::prefetch_tma_descriptor(&args.weights);
  if (args.cluster > 1) {
    cute::cluster_sync();
  } else {
    __syncthreads();
  }
  gpu::await_previous_kernel();

  if (warp < kWarpgroup / gpu::kWarp) {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (warp == 0) load_tiles<kLayout>(args);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    consume_tiles<kType, kLayout, Epilogue>(args, warp * gpu::kWarp / kWarpgroup - 1);
  }
}

}  // namespace tokenyard::sm90
