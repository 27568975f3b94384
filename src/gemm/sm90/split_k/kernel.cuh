// A GEMM on Hopper for so few rows that reading the weights is all that takes time.
//
// One producer warp streams weights into a deep ring from the moment that it knows their experts, whatever
// the consumers are waiting for. Three consumers take a tile's stages in turn, and so split its k.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/sm90/split_k/epilogue.cuh"

namespace tokenyard::sm90::split_k {

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];  // Counts one consumer's warps.
};

// A position in the ring.
struct Cursor {
  int stage;
  std::uint32_t phase = 0;

  __device__ void advance(const Args& args, int stages) {
    stage += stages;
    if (stage < args.layout.stages) return;
    stage -= args.layout.stages;
    phase ^= 1;
  }
  __device__ std::uint32_t address(const Args& args) const {
    return in_block(stage * args.layout.stage_bytes);
  }
};

// One warp's walk through its block's shares. All three roles take the same loop over those, since the code
// is read from memory while the kernel runs, and each copy of it would cost microseconds.
template <class Weights>
class Warp {
 public:
  static constexpr int kRows = Weights::kRows;
  static constexpr int kProducer = block_threads(kRows) / gpu::kWarp - 1;

  __device__ Warp(const Args& args, Barriers& barriers) : args_(args), barriers_(barriers), sums_(args) {}

  __device__ __forceinline__ void run() {
    const int consumer = warp_ * gpu::kWarp / kWarpgroup;
    const bool produces = warp_ == kProducer;
    const Batches<kRows> batches(args_, !produces);
    cursor_.stage = produces ? 0 : consumer;
    step_ = produces ? batches.own_tiles() * args_.halves * args_.steps : consumer;
    batches.for_each_share([&](const Batch& batch, int first, int end) {
      if (produces) {
        produce(batch, first, end);
      } else if (consumer < kConsumers) {
        consume(batch, first, end, consumer);
      } else {
        const float weight = own_weight(args_, batch);
#pragma unroll 1
        for (int tile = first; tile < end; ++tile)
          finish_tile(args_, batch, weight, tile, Weights::kResultScale, sums_);
      }
    });
    if (produces && args_.lead >= 0) gpu::let_next_kernel_start();
    // Even with no tile, so that whatever waits for this kernel has waited for the one before it too.
    gpu::await_previous_kernel();
  }

 private:
  __device__ __forceinline__ void produce(const Batch& batch, int first, int end) {
#pragma unroll 1
    for (Half half{batch.expert, first, 0}; half.tile < end; half.advance(args_)) {
#pragma unroll 1
      for (int step = 0; step < args_.steps; ++step, cursor_.advance(args_, 1)) {
        if (--step_ <= args_.lead) gpu::let_next_kernel_start();
        Weights::prefetch_scales(args_, half, step);
        barriers_.empty[cursor_.stage].wait(cursor_.phase ^ 1);
        if (cute::elect_one_sync()) {
          auto& full = barriers_.full[cursor_.stage];
          full.arrive_and_expect_tx(Weights::load(args_, half, step, cursor_.address(args_),
                                                  reinterpret_cast<std::uint64_t*>(&full)));
        }
        __syncwarp();
      }
    }
  }

  __device__ __forceinline__ void consume(const Batch& batch, int first, int end, int consumer) {
    Weights::expect(args_, batch.expert, first, end);
    Weights::Rows::load(args_, batch);
    Weights weights(args_);
#pragma unroll 1
    for (Half half{batch.expert, first, 0}; half.tile < end; half.advance(args_), step_ -= args_.steps) {
      weights.begin(half);
#pragma unroll 1
      for (; step_ < args_.steps; step_ += kConsumers, cursor_.advance(args_, kConsumers)) {
        weights.prepare(step_);
        barriers_.full[cursor_.stage].wait(cursor_.phase);
        weights.multiply(step_, cursor_.address(args_));
        barriers_.empty[cursor_.stage].arrive(0, gpu::lane_index() == 0);
      }
      sums_.store(consumer, half.index, weights.finish());
    }
  }

  const Args& args_;
  Barriers& barriers_;
  int warp_ = gpu::warp_index();
  Cursor cursor_{};
  int step_ = 0;  // A consumer's next in its tile, or how many the producer has left.
  TileSums<kRows> sums_;
};

template <class Weights, int kRows = Weights::kRows>
__global__ void __launch_bounds__(block_threads(kRows), is_wide(kRows) ? 1 : 2)
    split_k_gemm(const __grid_constant__ Args args) {
  __shared__ std::uint64_t words[2 * kMaxStages];
  auto& barriers = reinterpret_cast<Barriers&>(words);
  if (gpu::warp_index() == Warp<Weights>::kProducer) {
    if (const int stage = gpu::lane_index(); stage < kMaxStages) {
      barriers.full[stage].init(1);
      barriers.empty[stage].init(kWarpgroup / gpu::kWarp);
    }
    cutlass::arch::fence_barrier_init();
    Weights::prefetch(args);
  } else if constexpr (is_wide(kRows)) {
    static_assert(kWideGroups == block_threads(kRows) - gpu::kWarp);
    slot_counts(args).of_expert[threadIdx.x] = 0;
  }
  __syncthreads();
  // A secondary starts only after its primary has waited, so it may read the groups and its weights at once.
  if (!args.secondary) gpu::await_previous_kernel();
  if constexpr (is_wide(kRows)) count_slots(args);
  Warp<Weights>(args, barriers).run();
}

}  // namespace tokenyard::sm90::split_k
