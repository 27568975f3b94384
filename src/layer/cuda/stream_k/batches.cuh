// Which warp does what. Every block sorts the slots by expert for itself, so no kernel has to run first.
//
// An expert's slots are cut into batches in order. The blocks share out all the batches' tiles evenly, so a
// block has a few *segments*: neighbouring tiles of one batch. Its warps then share out a segment's steps
// evenly, as in stream-K. So every warp of the GPU reads weights, even for one token.
#pragma once

#include <cstdint>

#include "layer/cuda/block_sum.cuh"
#include "layer/cuda/stream_k/args.h"

namespace tokenyard::stream_k {

using gpu::kAllLanes;
using gpu::kWarp;

template <class T>
__device__ T* shared_array(int offset) {
  return reinterpret_cast<T*>(gpu::shared_memory() + offset);
}

struct alignas(8) Batch {
  std::int16_t expert;
  std::int16_t size;
  std::int16_t start;    // In the sorted slots.
  std::int16_t skipped;  // The expert's slots in earlier batches.
};

__device__ inline Batch batch_at(const Args& args, int index) {
  return shared_array<Batch>(args.layout.batches)[index];
}

// The whole block calls it, before any stage is in use. Returns how many batches there are.
__device__ inline int list_batches(const Args& args) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  auto* counts = shared_array<int>(0);
  auto* experts = shared_array<std::int16_t>(args.layout.experts);
#pragma unroll 4
  for (int slot = thread; slot < args.slots; slot += threads) {
    const std::int64_t id = args.ids.integer(slot / args.top_k, slot % args.top_k);
    experts[slot] = static_cast<std::int16_t>(id >= 0 && id < args.groups ? id : -1);
  }
  for (int expert = thread; expert < args.groups; expert += threads) counts[expert] = 0;
  __syncthreads();
  for (int slot = thread; slot < args.slots; slot += threads) {
    if (experts[slot] >= 0) atomicAdd(&counts[experts[slot]], 1);
  }
  __syncthreads();

  // One scan serves two sums: batches in the high half, and slots in the low.
  const int share = (args.groups + threads - 1) / kWarp / args.warps;
  const int begin = thread * share;
  const int end = min(begin + share, args.groups);
  int own = 0;
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert)
    own += (counts[expert] + args.batch_rows - 1) / args.batch_rows << 16 | counts[expert];
  auto [before, total] = gpu::block_sum(own);
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
#pragma unroll 1
    for (int skipped = 0; skipped < counts[expert]; skipped += args.batch_rows) {
      const int size = min(counts[expert] - skipped, int{args.batch_rows});
      shared_array<Batch>(args.layout.batches)[before >> 16] = {
          static_cast<std::int16_t>(expert), static_cast<std::int16_t>(size),
          static_cast<std::int16_t>(before & 0xffff), static_cast<std::int16_t>(skipped)};
      before += 1 << 16 | size;
    }
  }
  __syncthreads();
  return total >> 16;
}

// A whole warp calls it. It fills the batch's part of the sorted slots.
__device__ inline void sort_slots(const Args& args, const Batch& batch) {
  const auto* experts = shared_array<std::int16_t>(args.layout.experts);
  const int lane = gpu::lane_index();
  int found = -batch.skipped;
#pragma unroll 4
  for (int first = 0; first < args.slots; first += kWarp) {
    const bool match = first + lane < args.slots && experts[first + lane] == batch.expert;
    const unsigned matches = __ballot_sync(kAllLanes, match);
    const int row = found + __popc(matches & ((1U << lane) - 1));
    if (match && row >= 0 && row < batch.size)
      shared_array<std::int16_t>(args.layout.sorted)[batch.start + row] =
          static_cast<std::int16_t>(first + lane);
    found += __popc(matches);
  }
}

__device__ inline int slot_of(const Args& args, const Batch& batch, int row) {
  return shared_array<std::int16_t>(args.layout.sorted)[batch.start + row];
}

// Steps of a segment, counted from the first step of its expert's first tile.
struct Steps {
  int begin;
  int end;
};

// This block's tiles, counted through all the batches.
class BlockShare {
 public:
  __device__ BlockShare(const Args& args, int batches) : args_(args) {
    const int block = static_cast<int>(blockIdx.x);
    // A second segment takes as long to start as the first. So a few batches each get blocks of their own.
    if (batches > 0 && batches * kBlocksForOwnShare <= args.blocks) {
      const int each = static_cast<int>(gridDim.x / batches);
      const int batch = block / each;
      const auto bound = [&](int part) { return batch * weights_.tiles + weights_.tiles * part / each; };
      if (batch >= batches) return;
      begin_ = bound(block - batch * each);
      end_ = bound(block - batch * each + 1);
      return;
    }
    const int tiles = batches * weights_.tiles;
    const auto bound = [&](int of) {
      return tiles / args.blocks * of + tiles % args.blocks * of / args.blocks;
    };
    begin_ = bound(block);
    end_ = bound(block + 1);
  }

  __device__ bool empty() const { return begin_ == end_; }
  __device__ int first_batch() const { return begin_ / weights_.tiles; }
  __device__ bool has(int batch) const { return !empty() && batch * weights_.tiles < end_; }

  __device__ Steps steps(int batch, int warp) const {
    const int first = max(begin_ - batch * weights_.tiles, 0) * weights_.steps;
    const int count = min(end_ - batch * weights_.tiles, int{weights_.tiles}) * weights_.steps - first;
    return {first + count * warp / args_.warps, first + count * (warp + 1) / args_.warps};
  }

 private:
  static constexpr int kBlocksForOwnShare = 12;  // The few blocks that are left over then stay idle.

  const Args& args_;
  const TiledWeights& weights_ = args_.weights;
  int begin_ = 0;
  int end_ = 0;
};

}  // namespace tokenyard::stream_k
