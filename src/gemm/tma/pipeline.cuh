// The ring of stages between the producers and the consumers. A stage holds one step along k of the weights,
// the rows and their scales. Its `full` barrier says that it has been loaded, and `empty` that it has been
// read.
#pragma once

#include <cutlass/arch/barrier.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "core/cuda/device.cuh"
#include "gemm/common/tiles.h"
#include "gemm/tma/tile_config.h"

namespace tokenyard::tma {

// What a pipeline reads from a kernel's argument. Any of them may be a constant.
template <class Args>
concept PipelineArgs = requires(const Args& args) {
  { Args::kSharedBytes } -> std::convertible_to<int>;
  { args.tiling } -> std::convertible_to<Tiling>;
  { args.stages } -> std::convertible_to<int>;
  { args.stage_bytes } -> std::convertible_to<int>;
  { args.first_stage } -> std::convertible_to<int>;  // An offset in shared memory.
};

template <int kSharedBytes>
struct SharedStorage {
  std::byte buffers[kSharedBytes - kBarrierBytes];
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];  // Counts the producer warps.
  cutlass::arch::ClusterBarrier empty[kMaxStages];  // Counts the consumer warps of the whole cluster.
  Tile tiles[kMaxStages];  // A tile's first stage says which tile it is. One with no rows ends the kernel.

  float4 zeros;

  // From the scheduler to the producers.
  Tile next;
  cutlass::arch::ClusterTransactionBarrier tile_ready;
  cutlass::arch::ClusterBarrier tile_requested;  // In a cluster's first block. Counts all its producer warps.
};

template <PipelineArgs Args>
__device__ SharedStorage<Args::kSharedBytes>& storage() {
  static_assert(sizeof(SharedStorage<Args::kSharedBytes>) <= Args::kSharedBytes);
  return *reinterpret_cast<SharedStorage<Args::kSharedBytes>*>(gpu::shared_memory());
}

template <PipelineArgs Args>
__device__ int block_in_cluster(const Args& args) {
  return static_cast<int>(blockIdx.x) & (args.tiling.cluster - 1);
}

// So that the compiler knows that the whole warp has the same tile.
__device__ inline Tile uniform(const Tile& tile) {
  const auto bits = *reinterpret_cast<const uint4*>(&tile);
  const auto first = [](std::uint32_t word) { return __shfl_sync(gpu::kAllLanes, word, 0); };
  return same_bits<Tile>(uint4{first(bits.x), first(bits.y), first(bits.z), first(bits.w)});
}

// A whole warp calls it. `producers` counts warps, and `consumers` warpgroups.
template <PipelineArgs Args>
__device__ void init_barriers(const Args& args, int producers, int consumers) {
  if (const int stage = gpu::lane_index(); stage < args.stages) {
    storage<Args>().full[stage].init(producers);
    storage<Args>().empty[stage].init(args.tiling.cluster * consumers * kWarpgroup / gpu::kWarp);
  }
  if (gpu::lane_index() == 0) {
    storage<Args>().zeros = {};
    storage<Args>().tile_ready.init(1);
    storage<Args>().tile_requested.init(args.tiling.cluster * producers);
  }
  cutlass::arch::fence_barrier_init();
}

// One warp's position in the ring. Addresses are 32-bit ones of shared memory, since main loops have few
// cycles to spare.
template <PipelineArgs Args>
class Pipeline {
  using Storage = SharedStorage<Args::kSharedBytes>;
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

 public:
  __device__ explicit Pipeline(const Args& args) : args_(args) {
    if (gpu::lane_index() < args.tiling.cluster)
      empties_ = cute::set_block_rank(base_ + offsetof(Storage, empty), gpu::lane_index());
    empties_ = gpu::held(empties_);
  }

  __device__ int stage() const { return stage_; }
  __device__ std::uint32_t operands() const { return stages_ + stage_ * args_.stage_bytes; }

  // Only for Args that have scales.
  __device__ std::uint32_t scales(int slot) const {
    return base_ + args_.first_scales + slot * args_.scale_bytes;
  }
  __device__ Tile& tile() const {
    return gpu::in_shared<Tile>(base_ + offsetof(Storage, tiles) + stage_ * sizeof(Tile));
  }
  __device__ Full& full() const {
    return gpu::in_shared<Full>(base_ + offsetof(Storage, full) + stage_ * sizeof(Full));
  }
  __device__ std::uint64_t* barrier() const { return reinterpret_cast<std::uint64_t*>(&full()); }

  __device__ void await_empty() const {
    gpu::in_shared<Empty>(base_ + offsetof(Storage, empty) + stage_ * sizeof(Empty)).wait(phase_ ^ 1);
  }
  __device__ void await_full() const { full().wait(phase_); }

  // Every block of the cluster loads into this stage, so each must hear that a warp is done with it.
  __device__ void release(int stage) const {
    // Not a branch, which at the end of a loop would make ptxas think that the warp diverges.
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
            empties_ + stage * 8),
        "r"(empties_)
        : "memory");
  }

  // For a producer warp that copies by cp.async. The stage is not full until each lane that `copied` has had
  // its copies land. As in CUTLASS, wgmma then reads them with no other fence.
  __device__ void expect_copies(bool copied) const {
    if (copied)
      asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(gpu::shared_address(barrier()))
                   : "memory");
    __syncwarp();
  }
  __device__ void arrive_after_copies(bool copied) const {
    expect_copies(copied);
    if (gpu::lane_index() == 0) full().arrive_and_expect_tx(0);
  }

  // For a consumer that has no part in a tile.
  __device__ void skip(int steps) {
    for (int step = 0; step < steps; ++step, advance()) {
      await_full();
      release(stage_);
    }
  }

  __device__ void advance() {
    if (++stage_ < args_.stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

 private:
  const Args& args_;
  std::uint32_t base_ = __shfl_sync(gpu::kAllLanes, gpu::shared_address(&storage<Args>()), 0);
  std::uint32_t stages_ = base_ + args_.first_stage;
  std::uint32_t empties_ = 0;  // Lane m has those of block m.
  int stage_ = 0;
  std::uint32_t phase_ = 0;
};

}  // namespace tokenyard::tma
