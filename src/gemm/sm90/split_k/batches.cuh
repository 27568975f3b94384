// Which block does what. An expert's rows are cut into batches in order, and the blocks share out all the
// batches' tiles evenly. Every warp works that out for itself, even from the ids, so no kernel has to run
// first.
#pragma once

#include "core/cuda/device.cuh"
#include "gemm/sm90/split_k/args.h"

namespace tokenyard::sm90::split_k {

using gpu::kAllLanes;

// Rows of the result that have one expert.
struct Batch {
  int expert;
  int size;
  int first;
  unsigned rows;  // Bit i is for row first + i. Those past `size` are other batches'.

  __device__ int row(int index) const {
    unsigned later = rows;
#pragma unroll 1
    for (int skipped = 0; skipped < index; ++skipped) later &= later - 1;
    return first + lowest_bit(later);
  }
};

// Whole warps call each of these.
class Batches {
 public:
  __device__ explicit Batches(const Args& args) : args_(args) {
    const int batches = args.ids ? group_slots() : count_batches();
    const int all = batches * args.tiles;
    // Loading a second batch's rows takes as long as a tile. So if that gives no block more tiles, each batch
    // has blocks of its own.
    const int most = (all + args.blocks - 1) / args.blocks;
    const unsigned own = gridDim.x / max(batches, 1);
    const unsigned blocks = own * most >= args.tiles ? own * batches : gridDim.x;
    if (blockIdx.x >= blocks) return;
    const auto bound = [&](unsigned block) {
      return static_cast<int>(all / blocks * block + all % blocks * block / blocks);
    };
    begin_ = bound(blockIdx.x);
    end_ = bound(blockIdx.x + 1);
  }

  __device__ int own_tiles() const { return end_ - begin_; }

  // Calls body(batch, first, end) for each batch of which this block has tiles.
  template <class Body>
  __device__ __forceinline__ void for_each_share(Body body) const {
#pragma unroll 1
    for (int number = begin_; number < end_;) {
      const int first = number % args_.tiles;
      const int count = min(end_ - number, args_.tiles - first);
      body(args_.ids ? of_slots(number / args_.tiles) : of_groups(number / args_.tiles), first,
           first + count);
      number += count;
    }
  }

 private:
  // Each of these two returns how many batches there are.
  __device__ int group_slots() {
    const int lane = gpu::lane_index();
    const std::int64_t id =
        lane < args_.slots ? args_.ids.integer(lane / args_.top_k, lane % args_.top_k) : -1;
    expert_ = id >= 0 && id < args_.list.groups ? static_cast<int>(id) : -1;
    const unsigned same = __match_any_sync(kAllLanes, expert_);
    later_ = same >> lane << lane;
    starts_ = __ballot_sync(kAllLanes, expert_ >= 0 && __popc(same ^ later_) % args_.batch_rows == 0);
    return __popc(starts_);
  }

  __device__ int count_batches() const {
    int own = 0;
#pragma unroll 1
    for (int first = 0; first < args_.list.groups; first += gpu::kWarp) own += batches_in(own_span(first));
    return static_cast<int>(__reduce_add_sync(kAllLanes, own));
  }

  __device__ Batch of_slots(int index) const {
    const int first =
        lowest_bit(__ballot_sync(kAllLanes, __popc(starts_ << (31 - gpu::lane_index())) > index));
    const unsigned slots = __shfl_sync(kAllLanes, later_, first);
    return {__shfl_sync(kAllLanes, expert_, first), min(__popc(slots), int{args_.batch_rows}), 0, slots};
  }

  __device__ Batch of_groups(int index) const {
#pragma unroll 1
    for (int first = 0;; first += gpu::kWarp) {
      const RowSpan span = own_span(first);
      const int end = gpu::inclusive_warp_sum(batches_in(span));
      if (const unsigned ahead = __ballot_sync(kAllLanes, index < end); ahead != 0) {
        const int lane = lowest_bit(ahead);
        const int skipped = (index - end + batches_in(span)) * args_.batch_rows;
        return {first + lane, __shfl_sync(kAllLanes, min(span.count - skipped, int{args_.batch_rows}), lane),
                __shfl_sync(kAllLanes, span.start + skipped, lane), kAllLanes};
      }
      index -= __shfl_sync(kAllLanes, end, gpu::kWarp - 1);
    }
  }

  // This lane's of the 32 groups from `first`.
  __device__ RowSpan own_span(int first) const {
    const int group = first + gpu::lane_index();
    return group < args_.list.groups ? args_.list.span(group) : RowSpan{};
  }
  __device__ int batches_in(const RowSpan& span) const {
    return (span.count + args_.batch_rows - 1) / args_.batch_rows;
  }

  const Args& args_;
  int begin_ = 0;  // This block's tiles, counted through all the batches.
  int end_ = 0;
  int expert_ = 0;       // Of this lane's slot.
  unsigned later_ = 0;   // That slot, and its expert's later ones.
  unsigned starts_ = 0;  // The slots that start a batch.
};

}  // namespace tokenyard::sm90::split_k
