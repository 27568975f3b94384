// The ring of stages between the loader and the consumers. A stage holds 64 of k, of the weights and the
// rows.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cstddef>
#include <cstdint>

#include "core/cuda/device.cuh"
#include "gemm/sm90/args.h"

namespace tokenyard::sm90 {

struct SharedStorage {
  std::byte staging[kConsumers][kStagingBytes];
  std::byte stages[kPipelineBytes];
  cutlass::arch::ClusterTransactionBarrier full[kMostStages];
  cutlass::arch::ClusterBarrier empty[kMostStages];  // Counts the consumer warps of the whole cluster.
  Tile tiles[kMostStages];  // A tile's first stage says which it is. No rows: the end.
};
static_assert(sizeof(SharedStorage) <= kSharedBytes);

__device__ inline SharedStorage& storage() { return *reinterpret_cast<SharedStorage*>(gpu::shared_memory()); }

// One role's position in the ring.
class Pipeline {
 public:
  __device__ explicit Pipeline(const GemmArgs& args) : args_(args) {}

  __device__ void init_barriers() const {
    for (int stage = 0; stage < args_.stages; ++stage) {
      storage().full[stage].init(1);
      storage().empty[stage].init(args_.cluster * kConsumers * kWarpgroup / gpu::kWarp);
    }
    cutlass::arch::fence_barrier_init();
  }

  __device__ int stage() const { return stage_; }
  __device__ std::byte* weights() const { return storage().stages + stage_ * args_.stage_bytes; }
  __device__ std::byte* rows() const { return weights() + kWeightBytes; }
  __device__ Tile& tile() const { return storage().tiles[stage_]; }
  __device__ cutlass::arch::ClusterTransactionBarrier& full() const { return storage().full[stage_]; }

  __device__ void await_empty() const { storage().empty[stage_].wait(phase_ ^ 1); }
  __device__ void await_full() const { full().wait(phase_); }

  // Every block of the cluster loads rows into this stage, so each must hear that a warp is done with it.
  __device__ void release(int stage) const {
    storage().empty[stage].arrive(gpu::lane_index(), gpu::lane_index() < args_.cluster);
  }

  __device__ void advance() {
    if (++stage_ < args_.stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

 private:
  const GemmArgs& args_;
  int stage_ = 0;
  std::uint32_t phase_ = 0;
};

}  // namespace tokenyard::sm90
