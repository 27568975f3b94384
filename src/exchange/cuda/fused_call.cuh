// The steps of sequencing.h for a kernel that fuses all four. Every thread calls each in turn. Each block
// polls the flags for itself, and the first one keeps the deadline for all.
#pragma once

#include <cstdint>

#include "exchange/cuda/signals.cuh"

namespace tokenyard::gpu {

class FusedCall {
 public:
  __device__ FusedCall(const Endpoint& at, Box box, const CallInfo& info)
      : at_(at),
        box_(box),
        mailboxes_(at),
        call_(at.own().control().calls[box] + 1),
        user_number_(tokenyard::user_number(at, box, call_)),
        offer_(box == kOutbox ? call_ : at.own().control().last_offer + 1),
        signature_(info.signature()),
        running_(!at.stopped()) {
    prefetch_peers(at);
    const bool is_void = info.is_void(at.own().control().epoch_info);
    if (running_ && leads()) is_void ? stop_on_void_route(at, box) : publish_start(at, box, user_number_);
    running_ = running_ && !is_void;
  }

  __device__ static bool leads() { return blockIdx.x == 0 && threadIdx.x == 0; }

  __device__ const Endpoint& at() const { return at_; }
  __device__ Box box() const { return box_; }
  __device__ const Mailboxes& mailboxes() const { return mailboxes_; }
  __device__ CallNumber user_number() const { return user_number_; }
  __device__ Signature signature() const { return signature_; }
  __device__ bool running() const { return running_; }

  // A barrier, after which the call is running only if every thread says `well`.
  __device__ bool go_on_if(bool well) { return running_ = __syncthreads_and(running_ && well) != 0; }

  // This, `open` and `meet` return false once the exchange has stopped.
  template <class Condition>
  __device__ bool await(const Condition& condition) {
    return go_on_if(running_ && (threadIdx.x >= kWarp || poll(condition, signature_)));
  }

  __device__ bool open() {
    if (running_ && blockIdx.x == 0 && warp_index() == 1) mailboxes_.decline(lane_index(), kWarp);
    if (box_ == kOutbox && at_.shape().in_flight > 1)
      return await(OutboxClaimed{{at_, call_}, mailboxes_.tag()});
    return await(AllEqual<Flag::kOffered>{at_, box_, signal_of(box_ == kOutbox ? call_ - 1 : call_)});
  }

  // Only the first warp stays in this for long.
  __device__ void announce_sent() const {
    if (running_) announce(Flag::kSent, own());
  }

  __device__ bool meet() {
    if (!await(AllEqual<Flag::kSent>{at_, box_, own()})) {
      if (leads()) report_if_stale(at_);
      return false;
    }
    prefetch_peers(at_);
    fence_before_bulk_loads();
    // Nothing from here on waits, so the next kernel may take SMs.
    let_next_kernel_start();
    // This rank has waited for its own flag too, so all its blocks have read the call's numbers.
    if (leads()) {
      Control& control = at_.own().control();
      control.calls[box_] = call_;
      (box_ == kOutbox ? control.outbox_calls[at_.buffer_of(at_.rank)] : control.last_offer) = offer_;
      mailboxes_.count_declined();
    }
    return true;
  }

  __device__ void finish() const {
    if (running_) announce(Flag::kOffered, signal_of(offer_));
  }

  // One warp of each block waits.
  template <class Condition>
  __device__ bool poll(const Condition& condition, Signature signature) const {
    constexpr int kQuickTries = 256;  // Which read nothing but the flags.
    WarpThreads threads;
    std::int64_t lap = 0;
#pragma unroll 1
    for (int tries = 0; tries < kQuickTries; ++tries) {
      if (is_met(threads, at_, condition, lap)) return true;
      if (at_.counted && blockIdx.x == 0) lap = threads.lap();
    }
    return wait_long(at_, box_, signal_of(call_, signature), condition);
  }

 private:
  // Any one warp, not only the block's first.
  struct WarpThreads : BlockThreads<kWarp> {
    __device__ int lane() const { return lane_index(); }
  };

  // An outbox is sent, and an inbox is offered, by its owner.
  __device__ static bool names_own_buffer(Box box, Flag flag) {
    return (box == kOutbox) == (flag == Flag::kSent);
  }

  // Like AllFlagged, but it records only the buffers that peers own, since other blocks may still be using
  // those. Every block records the same. An offer is raised without a fence, so it needs no acquire either:
  // this rank's writes depend on seeing it.
  template <Flag kFlag>
  struct AllEqual {
    const Endpoint& at;
    Box box;
    Signal expected;

    __device__ bool missing(int peer) const {
      constexpr auto kOrder = kFlag == Flag::kSent ? cuda::memory_order_acquire : cuda::memory_order_relaxed;
      const int buffers = at.shape().in_flight;
#pragma unroll 1
      for (int buffer = 0; buffer < buffers; ++buffer) {
        if (!satisfies(SharedFlag(flags_of(at.own(buffer), box, kFlag)[peer]).load(kOrder), expected))
          continue;
        if (buffers > 1 && names_own_buffer(box, kFlag))
          at.state->buffer_of[peer] = static_cast<std::uint8_t>(buffer);
        return false;
      }
      return true;
    }
  };

  // Blocks may find different buffers free. All take the one that was claimed first.
  struct OutboxClaimed : OutboxFree {
    Tag tag;

    __device__ bool met(WarpThreads& threads) const {
      const int buffer = free_buffer(threads);
      if (buffer < 0) return false;
      if (threads.lane() != 0) return true;
      const cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device> claim(at.own().control().outbox_claim);
      const std::uint64_t own = tag * kMaxInFlight + buffer;
      std::uint64_t first = claim.load(cuda::memory_order_relaxed);
      if (first / kMaxInFlight != tag &&
          claim.compare_exchange_strong(first, own, cuda::memory_order_relaxed))
        first = own;
      at.state->buffer_of[at.rank] = static_cast<std::uint8_t>(first % kMaxInFlight);
      return true;
    }
  };

  __device__ Signal own() const { return signal_of(call_, signature_); }

  __device__ void announce(Flag flag, Signal signal) const {
    announce_from_last_block(at_, flag, [&](int peer) {
      const int buffer = at_.buffer_of(names_own_buffer(box_, flag) ? at_.rank : peer);
      Announcement announcement;
      announcement.flag = flags_of(at_.peer(peer, buffer), box_, flag) + at_.rank;
      announcement.signal = signal;
      return announcement;
    });
  }

  template <class Condition>
  __device__ __noinline__ static bool wait_long(const Endpoint& at, Box box, Signal own,
                                                Condition condition) {
    WarpThreads threads;
    if (blockIdx.x == 0) return await_peers(threads, at, box, own, condition);
    for (; !is_met(threads, at, condition, 0); threads.pause()) {
      if (threads.any(load_acquire(at.own().control().stopped) != 0)) return false;
    }
    return true;
  }

  const Endpoint& at_;
  Box box_;
  Mailboxes mailboxes_;
  CallNumber call_, user_number_;
  CallNumber offer_;  // The call that this one's buffers are offered for.
  Signature signature_;
  bool running_;
};

}  // namespace tokenyard::gpu
