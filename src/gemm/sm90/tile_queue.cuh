// Finds the tile with a given number, from counts that only the device knows. Unused capacity has no tiles.
#pragma once

#include <cstdint>

#include "core/cuda/device.cuh"
#include "gemm/sm90/args.h"

namespace tokenyard::sm90 {

// A whole warp uses it, with numbers that only grow. Each lane holds one of 32 groups at a time.
class TileQueue {
 public:
  __device__ TileQueue(const GroupList& list, Tiling tiling) : list_(list), tiling_(tiling) {}

  __device__ bool find(std::int64_t number, Tile& tile) {
    while (number >= last_end_) {
      if (first_group_ + gpu::kWarp >= list_.groups) return false;
      first_group_ += gpu::kWarp;
      load_groups();
    }
    const int lane = lowest_bit(__ballot_sync(gpu::kAllLanes, number < end_));
    const int count = __shfl_sync(gpu::kAllLanes, count_, lane);
    const std::int64_t begin = __shfl_sync(gpu::kAllLanes, end_, lane) - tiles_of(count);
    tile = tiling_.tile(first_group_ + lane, __shfl_sync(gpu::kAllLanes, start_, lane), count,
                        static_cast<int>(number - begin));
    return true;
  }

 private:
  __device__ std::int64_t tiles_of(int count) const {
    return std::int64_t{tiling_.row_tiles(count)} * tiling_.columns;
  }

  __device__ void load_groups() {
    const int group = first_group_ + gpu::lane_index();
    start_ = count_ = 0;
    if (group < list_.groups) {
      // A group is cut to the rows that exist, so that bad input cannot reach other memory.
      start_ = list_.starts.row(group).at<int>(0);
      count_ = list_.counts.row(group).at<int>(0);
      count_ = start_ < 0 ? 0 : max(0, min(count_, list_.capacity - start_));
    }
    end_ = tiles_of(count_);
#pragma unroll
    for (int distance = 1; distance < gpu::kWarp; distance *= 2) {
      const std::int64_t below = __shfl_up_sync(gpu::kAllLanes, end_, distance);
      if (gpu::lane_index() >= distance) end_ += below;
    }
    end_ += last_end_;
    last_end_ = __shfl_sync(gpu::kAllLanes, end_, gpu::kWarp - 1);
  }

  const GroupList& list_;
  Tiling tiling_;
  int first_group_ = -gpu::kWarp;
  int start_ = 0;
  int count_ = 0;
  std::int64_t end_ = 0;  // One past this lane's group's last tile.
  std::int64_t last_end_ = 0;
};

}  // namespace tokenyard::sm90
