// How the blocks of a kernel that moves rows raise flags.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/bulk.cuh"
#include "exchange/protocol/call.h"

namespace tokenyard::gpu {

using SharedFlag = cuda::atomic_ref<Signal, cuda::thread_scope_system>;

// One warp of each block calls this. It returns true in the last, and leaves `counter` at 0. With `ordered`,
// it releases this block's writes, and acquires those of the blocks that came before.
__device__ inline bool is_last_block(std::uint32_t& counter, bool ordered = false) {
  std::uint32_t before = 0;
  if (lane_index() == 0 && ordered) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&counter), "r"(gridDim.x - 1)
                 : "memory");
  } else if (lane_index() == 0) {
    before = atomicInc(&counter, gridDim.x - 1);
  }
  __syncwarp();
  return __shfl_sync(kAllLanes, before, 0) == gridDim.x - 1;
}

// Every thread of the kernel calls this. The last block to do so raises `announcement_for(peer)` on each
// peer.
template <class AnnouncementFor>
__device__ void announce_from_last_block(const Endpoint& at, Flag flag, AnnouncementFor announcement_for) {
  const int ranks = at.shape().ranks;
  Announcement next =
      static_cast<int>(threadIdx.x) < min(ranks, kWarp) ? announcement_for(lane_index()) : Announcement();
  __syncthreads();
  // "Offered" promises only that reads are done, and their values have all arrived by now. So it goes without
  // fences, which take microseconds.
  const bool sending = flag == Flag::kSent;
  if (warp_index() != 0 || !is_last_block(at.own().control().blocks_done, sending)) return;
  // Lane 0 has acquired before the warp's barrier, and each lane's flags follow a fence of its own. So the
  // lanes need not stay converged from here on.
  if (sending) cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_system);
  for (int peer = lane_index(); peer < ranks; peer += kWarp) {
    if (peer >= kWarp) next = announcement_for(peer);
    SharedFlag(*next.flag).store(next.signal, cuda::memory_order_relaxed);
  }
}

// The end of a send or receive kernel.
__device__ inline void announce_when_done(const Endpoint& at, Box box, Flag flag) {
  if (at.local() || at.stopped()) return;
  announce_from_last_block(at, flag, [&](int peer) { return Announcement(at, box, flag, peer); });
}

// The blocks of a wave run in pairs, so that they leave no odd SMs, which a GEMM's clusters could not use.
inline int cluster_for(const Chunk& chunk, const Queue& queue, int blocks) {
  return chunk.wave_tokens != nullptr && queue.hopper && blocks % 2 == 0 ? 2 : 1;
}

// Starts bringing a line into L1. An acquire empties L1, so what follows one would otherwise miss one by one.
template <class T>
__device__ void prefetch(const T* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_peers(const Endpoint& at) {
  prefetch(at.own().peers() + threadIdx.x % at.shape().ranks);
}

}  // namespace tokenyard::gpu
