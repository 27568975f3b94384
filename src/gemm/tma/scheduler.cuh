// The tile scheduler. One warp of each cluster finds its tiles, and posts them one at a time to the producers
// of its blocks. Tiles go to clusters round-robin, or from a counter if the kernel has one.
#pragma once

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::tma {

// What the scheduler and the producers read from a kernel's argument.
template <class Args>
concept SchedulerArgs = PipelineArgs<Args> && requires(const Args& args) {
  { args.list } -> std::convertible_to<SpanList>;
  { args.k_steps } -> std::convertible_to<int>;
  { args.counter } -> std::convertible_to<int*>;  // Zeroed, or null.
  { args.pdl_role } -> std::convertible_to<PdlRole>;
};

// Lane m posts to block m.
template <SchedulerArgs Args>
__device__ void post_tile(const Args& args, const Tile& tile) {
  const int lane = gpu::lane_index();
  if (args.tiling.cluster == 1 && lane == 0) {
    storage<Args>().next = tile;
    storage<Args>().tile_ready.arrive_and_expect_tx(0);
  } else if (lane < args.tiling.cluster) {
    storage<Args>().tile_ready.arrive_and_expect_tx(sizeof(Tile), lane, 1);
    const auto bits = same_bits<uint4>(tile);
    std::uint32_t to = gpu::shared_address(&storage<Args>().next);
    for (const std::uint32_t word : {bits.x, bits.y, bits.z, bits.w}) {
      cute::store_shared_remote(word, to, gpu::shared_address(&storage<Args>().tile_ready), lane);
      to += 4;
    }
  }
  __syncwarp();
}

// `Loop` cuts the tiles.
template <SchedulerArgs Args, class Loop>
class Scheduler {
 public:
  __device__ explicit Scheduler(const Args& args) : args_(args), queue_(args.list, args.tiling) {}

  // It needs no barrier, so it can run while they are set up.
  __device__ void find_first() {
    // A secondary kernel's groups were written before its primary began.
    if (args_.pdl_role != PdlRole::kSecondary) gpu::await_previous_kernel();
    find(static_cast<int>(first()));
  }

  __device__ void run() {
    const unsigned clusters = gridDim.x >> (args_.tiling.cluster - 1);
    unsigned last = first();
    for (std::uint32_t phase = 0;; phase ^= 1) {
      post_tile(args_, tile_);
      if (tile_.rows == 0) break;
      storage<Args>().tile_requested.wait(phase);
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
    tile_ = queue_.advance(distance, place) ? Loop::tile(args_.tiling, place, gpu::lane_index() % 2) : Tile{};
  }

  const Args& args_;
  gpu::TileQueue<SpanList> queue_;
  Tile tile_{};  // Lane m has that of block m.
};

// A producer warp's end of it.
template <SchedulerArgs Args>
class TileReceiver {
 public:
  // With a counter, the next tile is requested late, so that tiles start in the order of their numbers, but
  // in time to be ready.
  __device__ explicit TileReceiver(const Args& args)
      : request_step_(args.counter != nullptr ? max(args.k_steps - 4, 0) : 0) {}

  // Returns false at the end.
  __device__ bool take(Tile& tile) {
    storage<Args>().tile_ready.wait(phase_);
    phase_ ^= 1;
    tile = uniform(storage<Args>().next);
    return tile.rows != 0;
  }

  __device__ void at_step(int step) const {
    storage<Args>().tile_requested.arrive(0, step == request_step_ && gpu::lane_index() == 0);
  }

 private:
  int request_step_;
  std::uint32_t phase_ = 0;
};

}  // namespace tokenyard::tma
