// Finds the tile with a given number, from counts that only the device knows. Unused capacity has no tiles.
#pragma once

#include <cstdint>

#include "core/cuda/device.cuh"
#include "gemm/common/cuda/args.h"

namespace tokenyard::gpu {

// A whole warp uses it, with numbers that only grow. Each lane holds one of 32 groups at a time.
// A List is like a GroupList.
template <class List>
class TileQueue {
 public:
  __device__ TileQueue(const List& list, const Tiling& tiling) : list_(list), tiling_(tiling) {}

  // Steps on by `distance` tiles, the first time from tile 0.
  __device__ bool advance(int distance, TilePlace& place) {
    number_ += distance;
    for (;;) {
      if (const unsigned ahead = __ballot_sync(kAllLanes, number_ < end_); ahead != 0) {
        const int lane = lowest_bit(ahead);
        const int count = __shfl_sync(kAllLanes, count_, lane);
        const int index = __shfl_sync(kAllLanes, static_cast<int>(number_ - end_ + tiles_of(count_)), lane);
        place = {list_.group(first_group_ + lane), __shfl_sync(kAllLanes, start_, lane), count, index};
        return true;
      }
      if (first_group_ + kWarp >= size_) return false;
      number_ -= __shfl_sync(kAllLanes, end_, kWarp - 1);
      first_group_ += kWarp;
      load_groups();
    }
  }

 private:
  __device__ std::int64_t tiles_of(int count) const {
    return std::int64_t{tiling_.row_tiles(count)} * tiling_.columns;
  }

  __device__ void load_groups() {
    const int group = first_group_ + lane_index();
    size_ = list_.size();
    start_ = count_ = 0;
    if (group < list_.groups) {
      const RowSpan span = list_.span(group);
      start_ = span.start;
      count_ = span.count;
    }
    end_ = inclusive_warp_sum(tiles_of(count_));
  }

  const List& list_;
  const Tiling& tiling_;
  int size_ = list_.groups;
  int first_group_ = -kWarp;
  int start_ = 0;
  int count_ = 0;
  // Both count from the first tile of these 32 groups.
  std::int64_t number_ = 0;
  std::int64_t end_ = 0;  // One past this lane's group's last tile.
};

// Calls body(place) for tiles first, first + stride, and so on.
template <class List, class Body>
__device__ __forceinline__ void for_each_tile(const List& list, const Tiling& tiling, int first, int stride,
                                              Body body) {
  TileQueue queue(list, tiling);
  TilePlace place{};
  for (int distance = first; queue.advance(distance, place); distance = stride) body(place);
}

// A kernel's warps, kWarps a block, share out the rows, each in `spans` parts, and call body(group, row,
// part).
template <int kWarps, class List, class Body>
__device__ void for_each_span(const List& list, int spans, Body body) {
  const WarpShare share(warp_index(), kWarps);
  for_each_tile(list, Tiling{1, spans}, static_cast<int>(share.first), share.stride,
                [&](const TilePlace& place) {
                  body(place.group, place.start + place.index / spans, place.index % spans);
                });
}

}  // namespace tokenyard::gpu
