// One warp of each cluster finds its tiles, and posts them one at a time to the loaders of its blocks.
#pragma once

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::sm90 {

__device__ inline int block_in_cluster(const GemmArgs& args) {
  return static_cast<int>(blockIdx.x) & (args.tiling.cluster - 1);
}

// Lane m posts to block m.
__device__ inline void post_tile(const GemmArgs& args, const Tile& tile) {
  const int lane = gpu::lane_index();
  if (args.tiling.cluster == 1 && lane == 0) {
    storage().next = tile;
    storage().tile_ready.arrive_and_expect_tx(0);
  } else if (lane < args.tiling.cluster) {
    storage().tile_ready.arrive_and_expect_tx(sizeof(Tile), lane, 1);
    const auto bits = same_bits<uint4>(tile);
    std::uint32_t to = gpu::shared_address(&storage().next);
    for (const std::uint32_t word : {bits.x, bits.y, bits.z, bits.w}) {
      cute::store_shared_remote(word, to, gpu::shared_address(&storage().tile_ready), lane);
      to += 4;
    }
  }
  __syncwarp();
}

template <class Gemm>
class Scheduler {
 public:
  __device__ explicit Scheduler(const GemmArgs& args) : args_(args), queue_(args.list, args.tiling) {}

  // It needs no barrier, so it can run while they are set up.
  __device__ void find_first() {
    // The second of two linked products has had its groups since before the first began.
    if (args_.pdl_role != PdlRole::kSecondary) gpu::await_previous_kernel();
    find(static_cast<int>(first()));
  }

  __device__ void run() {
    const unsigned clusters = gridDim.x >> (args_.tiling.cluster - 1);
    unsigned last = first();
    for (std::uint32_t phase = 0;; phase ^= 1) {
      post_tile(args_, tile_);
      if (tile_.rows == 0) break;
      storage().tile_requested.wait(phase);
      // Numbers may wrap around, since only their distance counts.
      unsigned number = last + clusters;
      if (args_.counter != nullptr) {
        if (gpu::lane_index() == 0)
          number = clusters + atomicAdd(reinterpret_cast<unsigned*>(args_.counter), 1);
        number = __shfl_sync(gpu::kAllLanes, number, 0);
      }
      find(static_cast<int>(number - last));
      last = number;
    }
  }

 private:
  __device__ unsigned first() const { return blockIdx.x >> (args_.tiling.cluster - 1); }

  __device__ void find(int distance) {
    TilePlace place{};
    tile_ = queue_.advance(distance, place) ? Gemm::tile(args_.tiling, place, gpu::lane_index() % 2) : Tile{};
  }

  const GemmArgs& args_;
  gpu::TileQueue<SpanList> queue_;
  Tile tile_{};  // Lane m has that of block m.
};

// A loader warp's end of it.
class TileReceiver {
 public:
  // A tile is claimed late, so that tiles start in the order of their numbers, but in time to be ready.
  __device__ explicit TileReceiver(const GemmArgs& args)
      : request_step_(args.counter != nullptr ? max(args.k_steps - 4, 0) : 0) {}

  // Returns false at the end.
  __device__ bool take(Tile& tile) {
    storage().tile_ready.wait(phase_);
    phase_ ^= 1;
    tile = uniform(storage().next);
    return tile.rows != 0;
  }

  __device__ void at_step(int step) const {
    storage().tile_requested.arrive(0, step == request_step_ && gpu::lane_index() == 0);
  }

 private:
  int request_step_;
  std::uint32_t phase_ = 0;
};

}  // namespace tokenyard::sm90
