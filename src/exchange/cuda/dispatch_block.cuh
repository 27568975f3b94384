// What a block of a fused dispatch does, whether or not the call goes by packets. Its first warps plan while
// the others move rows.
//
// No block waits for another's plan: each works out the groups in its own shared memory, and each warp finds
// the tokens that it is to receive. The first block's plan is the one that goes into the route.
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/cuda/dispatch_rows.cuh"
#include "exchange/cuda/signals.cuh"

namespace tokenyard::gpu {

inline constexpr int kFusedPlanWarps = 4;
inline constexpr int kFusedPlanThreads = kFusedPlanWarps * kWarp;
inline constexpr int kFusedCopyWarps = 16;

// Copies `count` tokens, from `first` on, to rows that are `row_step` apart and laid out as in the outbox.
// There are fewer rows than warps, so they go in pieces.
__device__ inline void copy_tokens(const DispatchCall& call, int first, int count, std::byte* rows,
                                   std::int64_t row_step, const WarpShare& share) {
  constexpr int kVectorsInFlight = 8;
  constexpr int kPieceVectors = kVectorsInFlight * kWarp;
  const int vectors = call.shape.bytes(kData) / 16;
  const int pieces = ceil_div(vectors, kPieceVectors);
  const int parts = pieces + (call.shape.count[kScales] > 0 ? 1 : 0);
  for (int index = static_cast<int>(share.first); index < count * parts; index += share.stride) {
    const int part = index / count;
    const int token = first + index - part * count;
    std::byte* row = rows + (token - first) * row_step;
    if (part == pieces) {
      copy_scales(call, token, row);
      continue;
    }
    const int start = part * kPieceVectors;
    const auto* from = reinterpret_cast<const uint4*>(call.x.of[kData].row(token).data) + start;
    copy_batches<kVectorsInFlight>(
        min(kPieceVectors, vectors - start), [&](int i) { return from[i]; },
        [&](Row to, int i, uint4 bits) { reinterpret_cast<uint4*>(to.data)[start + i] = bits; },
        [&](auto store) { store({row, 16}); });
  }
}

// This block's view of the groups.
class BlockPlan {
 public:
  // Of a route, up to the end of its groups.
  static int route_words(const DispatchCall& call) {
    return static_cast<int>(call.route.counts_offset()) + call.at.groups();
  }
  static int shared_bytes(const DispatchCall& call) {
    return (route_words(call) + call.at.shape().ranks * call.at.layout.most_groups) * 4;
  }

  // `readers` is the number of warps that call `await`.
  __device__ BlockPlan(const DispatchCall& call, std::byte* shared, int route_words, int readers)
      : call_(call),
        route_(call.route),
        first_rows_(reinterpret_cast<std::int32_t*>(shared) + route_words),
        threads_(kFusedPlanThreads + readers * kWarp) {
    if (call.plan && blockIdx.x > 0) route_.attach(reinterpret_cast<std::int32_t*>(shared));
  }

  // The planning warps call this. `number` is the call's user_number.
  template <class Metadata>
  __device__ void make(Metadata metadata, CallNumber number) const {
    const Endpoint& at = call_.at;
    BlockThreads<kFusedPlanThreads> threads;
    if (call_.plan) {
      plan_groups(threads, at.layout, metadata, at.groups(), call_.packing, call_.capacity, route_,
                  first_rows_, blockIdx.x == 0 ? row_counters(at) : nullptr);
    }
    arrive_threads(kPlannedBarrier, threads_);
    if (call_.plan && blockIdx.x == 0 && threadIdx.x == 0) report_route(call_, number);
    if (call_.has_outputs && blockIdx.x == 0) fill_outputs(call_, metadata);
    clear_gaps(call_, route_, warp_index(), kFusedPlanWarps);
  }

  // Each of the other warps calls one of these at least once.
  __device__ void await() {
    if (!made_) sync_threads(kPlannedBarrier, threads_);
    made_ = true;
  }
  __device__ const std::int32_t* first_rows(int source) {
    await();
    return first_rows_ + source * call_.at.layout.most_groups;
  }

 private:
  static constexpr int kPlannedBarrier = 2;

  // Out of line, like look_up_physical.
  template <class Metadata>
  __device__ __noinline__ static void fill_outputs(const DispatchCall& call, Metadata metadata) {
    BlockThreads<kFusedPlanThreads> threads;
    fill_count_outputs(threads, call, metadata);
  }

  const DispatchCall& call_;
  RouteView route_;
  std::int32_t* first_rows_;
  int threads_;
  bool made_ = false;
};

}  // namespace tokenyard::gpu
