// How the blocks of a kernel that moves rows raise flags, and in a fused call also wait for them.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/bulk.cuh"
#include "exchange/protocol/sequencing.h"

namespace tokenyard::gpu {

using SharedFlag = cuda::atomic_ref<Signal, cuda::thread_scope_system>;

// Every thread of the kernel calls this. The last block to do so raises `announcement_for(peer)` on each
// peer.
template <class AnnouncementFor>
__device__ void announce_from_last_block(const Endpoint& at, Flag flag, AnnouncementFor announcement_for) {
  const int ranks = at.shape().ranks;
  Announcement next =
      static_cast<int>(threadIdx.x) < min(ranks, kWarp) ? announcement_for(lane_index()) : Announcement();
  __syncthreads();
  if (warp_index() != 0) return;
  // For "sent", the fences publish this block's writes and acquire those of the blocks that finished before
  // it. "Offered" promises only that reads are done, and their values have all arrived by now. So it goes
  // without the fences, which take microseconds.
  const bool sending = flag == Flag::kSent;
  if (sending) cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
  const bool last =
      lane_index() == 0 && atomicInc(&at.own().control().blocks_done, gridDim.x - 1) == gridDim.x - 1;
  __syncwarp();
  if (!__any_sync(kAllLanes, last)) return;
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

// Starts bringing a line into L1. An acquire empties L1, so what follows one would otherwise miss one by one.
template <class T>
__device__ void prefetch(const T* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The steps of sequencing.h for a kernel that fuses all four, on an exchange with one buffer of each kind.
// Every thread calls each in turn. Each block polls the flags for itself, and the first one keeps the
// deadline for all.
class FusedCall {
 public:
  __device__ FusedCall(const Endpoint& at, Box box, const CallInfo& info)
      : at_(at),
        box_(box),
        call_(at.own().control().calls[box] + 1),
        signature_(info.signature()),
        running_(!at.stopped()) {
    prefetch(at.own().peers() + threadIdx.x % at.shape().ranks);
    const bool is_void = info.is_void(at.own().control().epoch_info);
    if (running_ && blockIdx.x == 0 && threadIdx.x == 0) {
      is_void ? stop_on_void_route(at, box) : store_unfenced(at.own().shared_control().started[box], call_);
    }
    running_ = running_ && !is_void;
  }

  __device__ CallNumber number() const { return call_; }

  // This and `meet` return false once the exchange has stopped.
  __device__ bool open() { return await<Flag::kOffered>(signal_of(box_ == kOutbox ? call_ - 1 : call_)); }

  // Only the first warp stays in this for long.
  __device__ void announce_sent() const {
    if (running_) announce(Flag::kSent, own());
  }

  __device__ bool meet() {
    if (!await<Flag::kSent>(own())) {
      if (blockIdx.x == 0 && threadIdx.x == 0) report_if_stale(at_);
      return false;
    }
    prefetch(at_.own().peers() + threadIdx.x % at_.shape().ranks);
    fence_before_bulk_loads();
    // Nothing from here on waits, so the next kernel may take SMs.
    let_next_kernel_start();
    // This rank has waited for its own flag too, so all its blocks have read the call's number.
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      Control& control = at_.own().control();
      control.calls[box_] = call_;
      (box_ == kOutbox ? control.outbox_calls[0] : control.last_offer) = offer();
    }
    return true;
  }

  __device__ void finish() const {
    if (running_) announce(Flag::kOffered, signal_of(offer()));
  }

 private:
  // An offer is raised without a fence, so it needs no acquire either: this rank's writes depend on seeing
  // it.
  template <Flag kFlag>
  struct AllEqual {
    Signal* flags;
    Signal expected;

    __device__ bool missing(int peer) const {
      constexpr auto kOrder = kFlag == Flag::kSent ? cuda::memory_order_acquire : cuda::memory_order_relaxed;
      return !satisfies(SharedFlag(flags[peer]).load(kOrder), expected);
    }
  };

  __device__ Signal own() const { return signal_of(call_, signature_); }
  __device__ CallNumber offer() const { return box_ == kOutbox ? call_ : call_ + 1; }

  __device__ void announce(Flag flag, Signal signal) const {
    announce_from_last_block(at_, flag, [&](int peer) {
      Announcement announcement;
      announcement.flag = flags_of(at_.peer(peer), box_, flag) + at_.rank;
      announcement.signal = signal;
      return announcement;
    });
  }

  template <Flag kFlag>
  __device__ bool await(Signal expected) {
    const AllEqual<kFlag> condition{flags_of(at_.own(), box_, kFlag), expected};
    running_ = __syncthreads_and(running_ && (threadIdx.x >= kWarp || poll(condition))) != 0;
    return running_;
  }

  template <class Condition>
  __device__ bool poll(const Condition& condition) const {
    constexpr int kQuickTries = 256;  // Which read nothing but the flags.
    BlockThreads<kWarp> threads;
    std::int64_t lap = 0;
#pragma unroll 1
    for (int tries = 0; tries < kQuickTries; ++tries) {
      if (!any_missing(threads, at_, condition, lap)) return true;
      if (at_.counted && blockIdx.x == 0) lap = threads.lap();
    }
    return wait_long(at_, box_, own(), condition);
  }

  template <class Condition>
  __device__ __noinline__ static bool wait_long(const Endpoint& at, Box box, Signal own,
                                                Condition condition) {
    BlockThreads<kWarp> threads;
    if (blockIdx.x == 0) return await_peers(threads, at, box, own, condition);
    for (; any_missing(threads, at, condition, 0); threads.pause()) {
      if (threads.any(load_acquire(at.own().control().stopped) != 0)) return false;
    }
    return true;
  }

  const Endpoint& at_;
  Box box_;
  CallNumber call_;
  Signature signature_;
  bool running_;
};

}  // namespace tokenyard::gpu
