// The `Threads` of layout/plan.h and protocol/peer_wait.h, as the first kThreads threads of a block.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "core/cuda/device.cuh"

namespace tokenyard::gpu {

template <int kThreads>
class BlockThreads {
 public:
  __device__ int lane() const { return static_cast<int>(threadIdx.x); }
  __device__ int size() const { return kThreads; }
  __device__ void pause() const { __nanosleep(20); }
  __device__ double seconds() const { return 1e-9 * static_cast<double>(now() - start_); }

  __device__ std::int64_t lap() {
    const std::int64_t before = last_lap_;
    return (last_lap_ = now()) - before;
  }

  __device__ static void sync() {
    if constexpr (kThreads == kWarp) {
      __syncwarp();
    } else {
      sync_threads(kBarrier, kThreads);
    }
  }

  __device__ bool any(bool flag) const {
    int found = flag ? 1 : 0;
    if constexpr (kThreads == kWarp) {
      __syncwarp();
      found = __any_sync(kAllLanes, flag);
    } else {
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p; }"
          : "+r"(found)
          : "n"(kBarrier), "n"(kThreads)
          : "memory");
    }
    return found != 0;
  }

  __device__ int exclusive_sum(int value, int& total) const {
    __shared__ int sums[kThreads / kWarp];
    const int warp = lane() / kWarp;
    const int inclusive = inclusive_warp_sum(value);
    if (lane_index() == kWarp - 1) sums[warp] = inclusive;
    sync();
    const int sum = lane_index() < kThreads / kWarp ? sums[lane_index()] : 0;
    total = __reduce_add_sync(kAllLanes, sum);
    const int before = __reduce_add_sync(kAllLanes, lane_index() < warp ? sum : 0);
    sync();
    return before + inclusive - value;
  }

  // A warp takes its lanes' words one after another, so that neighbouring bits are written together.
  template <class Body>
  __device__ void for_each_bit(std::uint32_t bits, int key, int first, Body body) const {
    for (unsigned lanes = __ballot_sync(kAllLanes, bits != 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      const std::uint32_t word = __shfl_sync(kAllLanes, bits, lane);
      const int its_key = __shfl_sync(kAllLanes, key, lane);
      const int number = __shfl_sync(kAllLanes, first, lane) + count_bits(word & ((1U << lane_index()) - 1));
      if ((word >> lane_index() & 1U) != 0) body(its_key, lane_index(), number);
    }
  }

 private:
  static constexpr int kBarrier = 1;

  __device__ static std::int64_t now() {
    return static_cast<std::int64_t>(cuda::ptx::get_sreg_globaltimer());
  }

  std::int64_t start_ = now();
  std::int64_t last_lap_ = start_;
};

}  // namespace tokenyard::gpu
