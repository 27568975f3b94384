// Which block does what. An expert's rows are cut into batches in order, and the blocks share out all the
// batches' tiles evenly. Every warp works that out for itself, even from the ids, so no kernel has to run
// first.
#pragma once

#include "core/cuda/device.cuh"
#include "gemm/sm90/split_k/args.h"

namespace tokenyard::sm90::split_k {

using gpu::kAllLanes;

__device__ inline std::uint32_t in_block(int offset) {
  return gpu::shared_address(gpu::shared_memory()) + offset;
}

// Of that slot, or -1.
__device__ inline int expert_of(const Args& args, int slot) {
  const std::int64_t id = slot < args.slots ? args.ids.integer(slot / args.top_k, slot % args.top_k) : -1;
  return id >= 0 && id < args.list.groups ? static_cast<int>(id) : -1;
}

// A wide kernel has too many slots for a warp, so its whole block counts them first.
__device__ inline SlotCounts& slot_counts(const Args& args) {
  return gpu::in_shared<SlotCounts>(in_block(args.layout.counts));
}

// The counts start at zero.
__device__ inline void count_slots(const Args& args) {
  SlotCounts& counts = slot_counts(args);
#pragma unroll 1
  for (int slot = static_cast<int>(threadIdx.x); slot - gpu::lane_index() < args.slots;
       slot += block_threads(kWideRows)) {
    const int expert = expert_of(args, slot);
    counts.experts[slot] = static_cast<std::int16_t>(expert);
    if (expert >= 0) atomicAdd(&counts.of_expert[expert], 1);
  }
  __syncthreads();
}

// Rows of the result that have one expert.
struct Batch {
  int expert;
  int size;
  int own_row;  // Lane i has the i-th. Those past `size` have the last.

  // Whole warps call it.
  __device__ int row(int index) const { return __shfl_sync(kAllLanes, own_row, index); }
};

// Whole warps call each of these.
template <int kRows>
class Batches {
 public:
  // Without `finds_rows`, a batch may have only its expert and its size.
  __device__ Batches(const Args& args, bool finds_rows) : args_(args), finds_rows_(finds_rows) {
    const int batches = has_slot_a_lane() ? group_slots() : count_batches();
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
      body(has_slot_a_lane() ? of_slots(number / args_.tiles) : of_groups(number / args_.tiles), first,
           first + count);
      number += count;
    }
  }

 private:
  __device__ bool has_slot_a_lane() const { return !is_wide(kRows) && args_.ids; }

  __device__ static int own_index(int size) { return min(gpu::lane_index(), size - 1); }

  __device__ static int nth_bit(unsigned bits, int index) {
#pragma unroll 1
    for (int skipped = 0; skipped < index; ++skipped) bits &= bits - 1;
    __syncwarp();
    return lowest_bit(bits);
  }

  // Each of these two returns how many batches there are.
  __device__ int group_slots() {
    const int lane = gpu::lane_index();
    expert_ = expert_of(args_, lane);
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
    const int size = min(__popc(slots), int{args_.batch_rows});
    return {__shfl_sync(kAllLanes, expert_, first), size, nth_bit(slots, own_index(size))};
  }

  __device__ Batch of_groups(int index) const {
#pragma unroll 1
    for (int first = 0;; first += gpu::kWarp) {
      const RowSpan span = own_span(first);
      const int end = gpu::inclusive_warp_sum(batches_in(span));
      if (const unsigned ahead = __ballot_sync(kAllLanes, index < end); ahead != 0) {
        const int lane = lowest_bit(ahead);
        const int skipped = (index - end + batches_in(span)) * batch_rows<kRows>(args_);
        const int size = __shfl_sync(kAllLanes, min(span.count - skipped, batch_rows<kRows>(args_)), lane);
        const int row = __shfl_sync(kAllLanes, span.start + skipped, lane) + own_index(size);
        return {first + lane, size, is_wide(kRows) && finds_rows_ ? slot_of(first + lane, row) : row};
      }
      index -= __shfl_sync(kAllLanes, end, gpu::kWarp - 1);
    }
  }

  // The expert's index-th slot.
  __device__ int slot_of(int expert, int index) const {
    const std::int16_t* experts = slot_counts(args_).experts + gpu::lane_index();
    int own_first = 0;
    unsigned own_matches = 0;
    int own_skipped = 0;
#pragma unroll 4
    for (int first = 0; first < args_.slots; first += gpu::kWarp) {
      const unsigned matches = __ballot_sync(kAllLanes, experts[first] == expert);
      if (index >= 0) {
        own_first = first;
        own_matches = matches;
        own_skipped = index;
      }
      index -= __popc(matches);
    }
    return own_first + nth_bit(own_matches, own_skipped);
  }

  // This lane's of the 32 groups from `first`. A wide kernel's spans count within an expert's slots.
  __device__ RowSpan own_span(int first) const {
    const int group = first + gpu::lane_index();
    if constexpr (is_wide(kRows)) return {0, slot_counts(args_).of_expert[group]};
    return group < args_.list.groups ? args_.list.span(group) : RowSpan{};
  }
  __device__ int batches_in(const RowSpan& span) const {
    if constexpr (is_wide(kRows)) return ceil_div(span.count, kRows);
    return (span.count + args_.batch_rows - 1) / args_.batch_rows;
  }

  const Args& args_;
  bool finds_rows_;
  int begin_ = 0;  // This block's tiles, counted through all the batches.
  int end_ = 0;
  int expert_ = 0;       // Of this lane's slot.
  unsigned later_ = 0;   // That slot, and its expert's later ones.
  unsigned starts_ = 0;  // The slots that start a batch.
};

}  // namespace tokenyard::sm90::split_k
