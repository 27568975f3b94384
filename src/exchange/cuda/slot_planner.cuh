// The source's planning of a dispatch.
//
// A slot's index is the number of earlier slots with its expert. Each block takes a run of tokens, counts all
// slots before that run for itself, and then ranks its own in order. So no block waits for another.
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/cuda/block_threads.cuh"
#include "exchange/protocol/dispatch_plan.h"

namespace tokenyard::gpu {

// Each lane adds one to counts[key], unless its key is negative, and gets the count before, as if the lanes
// took turns in order.
__device__ inline int count_in_order(int* counts, int key) {
  __syncwarp();
  const unsigned same = __match_any_sync(kAllLanes, key);
  const int before = key >= 0 ? counts[key] + count_bits(same & ((1U << lane_index()) - 1)) : 0;
  __syncwarp();
  if (key >= 0 && same >> lane_index() == 1) counts[key] = before + 1;
  return before;
}

// The first kPlanWarps warps of every block use it together.
template <int kPlanWarps>
class SlotPlanner {
 public:
  static constexpr int kPlanThreads = kPlanWarps * kWarp;

  static int shared_bytes(const Shape& shape) {
    return round_up(
        shape.physical_experts * 4 + shape.ranks * kBatchWords * 4 + kBatchTokens * shape.top_k * 2, 16);
  }

  // A multiple of 8, so that no two blocks share a byte of a bitmap.
  static int run_tokens(int tokens, int blocks) { return round_up(ceil_div(tokens, blocks), 8); }

  __device__ SlotPlanner(const DispatchCall& call, const ExpertMap& expert_map, std::byte* shared)
      : call_(call),
        shape_(call.at.shape()),
        expert_map_(expert_map),
        counts_(reinterpret_cast<int*>(shared)),
        wanted_(reinterpret_cast<std::uint32_t*>(counts_ + shape_.physical_experts)),
        experts_(reinterpret_cast<std::int16_t*>(wanted_ + shape_.ranks * kBatchWords)) {}

  __device__ void plan_run(int run_tokens) {
    const std::int64_t start = std::int64_t{blockIdx.x} * run_tokens;
    if (!call_.plan || (start >= call_.tokens && blockIdx.x > 0)) return;
    const int begin = static_cast<int>(start);
    const int end = begin + min(run_tokens, call_.tokens - begin);
    for (int expert = thread_; expert < shape_.physical_experts; expert += kPlanThreads) counts_[expert] = 0;
    for (int word = thread_; word < shape_.ranks * kBatchWords; word += kPlanThreads) wanted_[word] = 0;
    sync();
    if (begin > 0) count_slots(begin * shape_.top_k);
    for (int first = begin; first < end; first += min(kBatchTokens, end - first)) {
      plan_batch(first, min(kBatchTokens, end - first));
    }
    if (end == call_.tokens) publish_counts(call_, counts_, thread_, kPlanThreads);
  }

 private:
  static constexpr int kBatchTokens = kPlanThreads / 2;
  static constexpr int kBatchWords = kBatchTokens / 32;

  __device__ static void sync() { BlockThreads<kPlanThreads>::sync(); }

  __device__ void count_slots(int slots) {
    const Matrix& ids = call_.ids;
    if (ids.row_step != ids.column_step * shape_.top_k) {
      count_ids(slots, [&](int slot) { return ids.integer(slot / shape_.top_k, slot % shape_.top_k); });
    } else if (ids.dtype == DType::kInt64) {
      count_ids(slots, [&](int slot) { return ids.row(0).at<std::int64_t>(slot); });
    } else {
      count_ids(slots, [&](int slot) { return ids.row(0).at<std::int32_t>(slot); });
    }
  }

  template <class Load>
  __device__ void count_ids(int slots, Load load) {
    constexpr int kInFlight = 8;
    for (std::int64_t first = thread_; first < slots; first += kInFlight * kPlanThreads) {
      std::int64_t ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const std::int64_t slot = first + i * kPlanThreads;
        ids[i] = slot < slots ? load(static_cast<int>(slot)) : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int expert = expert_map_.physical(ids[i], static_cast<int>(first + i * kPlanThreads));
        if (expert >= 0) atomicAdd(&counts_[expert], 1);
      }
    }
  }

  __device__ void plan_batch(int first, int tokens) {
    const Endpoint& at = call_.at;
    const int top_k = shape_.top_k;
    for (int slot = thread_; slot < tokens * top_k; slot += kPlanThreads) {
      const int token = slot / top_k;
      const std::int16_t expert = experts_[slot] =
          publish_expert(call_, expert_map_, first + token, slot - token * top_k);
      if (expert >= 0)
        atomicOr(&wanted_[at.layout.partition.owner(expert) * kBatchWords + token / 32], 1U << token % 32);
    }
    sync();
    if (thread_ >= kPlanThreads - kWarp) {
      rank_slots(at.own_box().records(first), tokens * top_k);
    } else {
      publish_wanted(first, tokens);
    }
    sync();
  }

  // And clears it for the next batch.
  __device__ void publish_wanted(int first, int tokens) {
    constexpr int kBatchBytes = kBatchTokens / 8;
    const Endpoint& at = call_.at;
    auto* bytes = reinterpret_cast<std::uint8_t*>(wanted_);
    for (int index = thread_; index < shape_.ranks * kBatchBytes; index += kPlanThreads - kWarp) {
      const int byte = index % kBatchBytes;
      if (byte * 8 >= tokens) continue;
      reinterpret_cast<std::uint8_t*>(
          at.metadata_for(index / kBatchBytes).wanted(at.rank))[first / 8 + byte] = bytes[index];
      bytes[index] = 0;
    }
  }

  // One warp walks the slots in order, so that no atomic decides an index.
  __device__ void rank_slots(SlotRecord* records, int slots) {
    const int lane = lane_index();
    for (int first = 0; first < slots; first += kWarp) {
      const int expert = first + lane < slots ? experts_[first + lane] : kUnused;
      const int index = count_in_order(counts_, expert);
      if (expert >= 0) records[first + lane].index = index;
    }
  }

  const DispatchCall& call_;
  const Shape& shape_;
  ExpertMap expert_map_;
  int* counts_;
  std::uint32_t* wanted_;
  std::int16_t* experts_;
  int thread_ = static_cast<int>(threadIdx.x);
};

}  // namespace tokenyard::gpu
