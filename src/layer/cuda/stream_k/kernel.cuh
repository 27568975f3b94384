// Either of a layer's GEMMs, for so few rows an expert that reading the weights is all that takes time. It
// has one block for each SM. A block keeps one batch's rows in shared memory, and streams weights past them.
#pragma once

#include "layer/cuda/stream_k/epilogue.cuh"

namespace tokenyard::stream_k {

// One warp's walk through its block's segments.
template <DType kType, Format kFormat>
class Warp {
  using Rows = GatheredRows<kType, kFormat>;

 public:
  __device__ Warp(const Args& args, int batches) : args_(args), share_(args, batches), stage_(args) {}

  __device__ __forceinline__ void run() {
    const int first = share_.first_batch();
    load_first_step(first);
    for (int index = first + warp_; share_.has(index); index += args_.warps)
      sort_slots(args_, batch_at(args_, index));
    // Only the second GEMM's rows come from the kernel before it.
    gpu::await_previous_kernel();
    __syncthreads();
#pragma unroll 1
    for (int index = first; share_.has(index); ++index) run_segment(index);
  }

 private:
  __device__ __forceinline__ void load_first_step(int index) {
    if (!share_.has(index)) return;
    const Steps steps = share_.steps(index, warp_);
    if (steps.begin == steps.end) return;
    stage_.seek(batch_at(args_, index).expert, steps.begin / args_.weights.steps);
    stage_.load(steps.begin % args_.weights.steps);
  }

  __device__ __forceinline__ void run_segment(int index) {
    const Batch batch = batch_at(args_, index);
    Rows::load(args_, batch);
    const Steps steps = share_.steps(index, warp_);
    int tile = steps.begin / args_.weights.steps;
    int step = steps.begin % args_.weights.steps;
    int left = steps.end - steps.begin;
#pragma unroll 1
    do {
      const int count = min(left, args_.weights.steps - step);
      const bool began_tile = step == 0 && count > 0;
      left -= count;
      Acc acc = {};
      if (began_tile) prefetch_bias(args_, batch.expert, tile);
      multiply(batch, tile, {step, step + count}, left > 0, acc);
      if (!began_tile) store_partial_sums(args_, batch, acc);
      if (left == 0) {
        load_first_step(index + 1);
        gpu::sync_threads(1, static_cast<int>(blockDim.x));
        if (began_tile) add_later_warps(batch, index, tile, acc);
      }
      if (began_tile) finish_tile(args_, batch, tile, Step<kType, kFormat>::kResultScale, acc);
      ++tile;
      step = 0;
    } while (left > 0);
  }

  // These `steps` count from the tile's first. The first of them is on its way already.
  __device__ __forceinline__ void multiply(const Batch& batch, int tile, Steps steps, bool more_tiles,
                                           Acc& acc) {
    const int row = gpu::lane_index() / 4;
    const std::uint32_t rows[] = {Rows::lane_address(args_, min(row, batch.size - 1)),
                                  Rows::lane_address(args_, min(row + 8, batch.size - 1))};
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const Step<kType, kFormat> held(stage_);
      const bool last = step + 1 == steps.end;
      if (last && more_tiles) stage_.seek(batch.expert, tile + 1);
      if (!last || more_tiles) stage_.load(last ? 0 : step + 1);
      if (batch.size > 8) {
        held.template multiply<2>(rows, step, acc);
      } else {
        held.template multiply<1>(rows, step, acc);
      }
    }
  }

  __device__ __forceinline__ void add_later_warps(const Batch& batch, int index, int tile, Acc& acc) const {
    const int lane = gpu::lane_index();
    const Steps of_lane = share_.steps(index, lane);
    const bool has_part = lane > warp_ && lane < args_.warps && of_lane.begin < of_lane.end &&
                          of_lane.begin < (tile + 1) * args_.weights.steps;
#pragma unroll 1
    for (unsigned warps = __ballot_sync(kAllLanes, has_part); warps != 0; warps &= warps - 1)
      add_partial_sums(args_, batch, lowest_bit(warps), acc);
  }

  const Args& args_;
  int warp_ = gpu::warp_index();
  BlockShare share_;
  Stage<kFormat> stage_;
};

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1) stream_k_gemm(const __grid_constant__ Args args) {
  // The second GEMM starts only after this, so it may read the ids and its weights at once.
  if (args.first) gpu::await_previous_kernel();
  gpu::let_next_kernel_start();
  Warp<kType, kFormat>(args, list_batches(args)).run();
}

}  // namespace tokenyard::stream_k
