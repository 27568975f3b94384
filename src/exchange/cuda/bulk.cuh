// What the kernels that move rows share: TMA copies, the split of work among warps, and their announcement.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#include "core/cuda/device.cuh"
#include "exchange/sequencing.h"

namespace tokenyard::gpu {

// A NaN in both 16-bit formats.
inline constexpr std::uint16_t kNanBits = 0x7fff;

// A lane holds slots `lane` and `lane + 32` of a token.
inline constexpr int kSlotsPerLane = kMaxTopK / kWarp;

__device__ inline void init_barrier(std::uint64_t* barrier) {
  cuda::ptx::mbarrier_init(barrier, 1);
  cuda::ptx::fence_proxy_async();
}

// One lane starts the load. `barrier` completes a phase when the bytes have landed.
__device__ inline void bulk_load(std::byte* to, const std::byte* from, std::uint32_t bytes,
                                 std::uint64_t* barrier) {
  namespace ptx = cuda::ptx;
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier, bytes);
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, barrier);
}

__device__ inline void await_load(std::uint64_t* barrier, std::uint32_t parity) {
  while (!cuda::ptx::mbarrier_try_wait_parity(barrier, parity)) {
  }
}

// This warp's share of a list: entries first, first + stride, and so on. Neighbouring entries go to different
// blocks, so that a short list still spreads over the SMs.
struct WarpShare {
  __device__ WarpShare(int warp, int warps)
      : first(warp * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x)),
        stride(warps * static_cast<int>(gridDim.x)) {}
  std::int64_t first;
  int stride;
};

__device__ inline void fill_row(Row row, int width, std::uint16_t bits) {
  for (int column = lane_index(); column < width; column += kWarp) row.at<std::uint16_t>(column) = bits;
}

// Every thread of the kernel ends with this. The last block to finish tells the peers.
__device__ inline void announce_when_done(const Endpoint& at, Buffer buffer, News news) {
  if (at.alone()) return;
  __syncthreads();
  if (warp_index() != 0) return;
  bool last = false;
  if (lane_index() == 0) {
    // Release passes on this block's reads and writes, and acquire takes in those of the blocks before it.
    cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> done(at.own().control().blocks_done);
    last = done.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
    if (last) done.store(0, cuda::memory_order_relaxed);
  }
  __syncwarp();
  if (__any_sync(kAllLanes, last)) announce(at, buffer, news, lane_index(), kWarp);
}

}  // namespace tokenyard::gpu
