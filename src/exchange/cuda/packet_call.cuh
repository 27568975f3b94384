// The protocol of mailbox.h within a fused kernel. The block's last warp sends and reads the headers. The
// others meanwhile send their packets, without knowing yet whether the call will go by them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "exchange/cuda/fused_call.cuh"
#include "exchange/protocol/packet_calls.h"

namespace tokenyard::gpu {

// The room to leave for the static shared memory of a kernel that has a PacketCall.
inline constexpr int kStaticSharedBytes = 2048;

// Every block polls the headers, so a call that moves next to nothing takes few.
inline int blocks_for_packets(int most, std::int64_t rows, int row_bytes) {
  return static_cast<int>(std::clamp<std::int64_t>(rows * row_bytes / 4096, 1, most));
}

// Reads of one line of host memory take turns, and a write to it waits behind them. There 32 blocks that poll
// take ten times as long as the four kernels, which poll from one.
inline bool may_poll_from(int blocks, const Endpoint& at) { return !at.host_windows || blocks <= 2; }

static_assert(kMostPacketRanks == 2 * kWarp, "A lane looks after two peers.");

__device__ inline bool is_header_warp() { return threadIdx.x >= blockDim.x - kWarp; }

// Whether this is the header warp of the last block to start. What that warp sends tells a peer that all
// blocks are resident, so that it may wait for their packets. All threads call it, once.
__device__ inline bool starts_last(const Endpoint& at) {
  return is_header_warp() && is_last_block(at.own().control().blocks_started);
}

// The packets that one thread reads: those of first[0], first[step], ... that have their bit in `wanted`.
struct PacketPlaces {
  Packet* first;
  int step;
  unsigned wanted;

  __device__ bool has(int i) const { return (wanted >> i & 1U) != 0; }
  __device__ Packet* at(int i) const { return first + i * step; }

  // As `wanted`, for a lane that has entries `start`, `start` + 32, ... below `end`. At most 16.
  __device__ static unsigned below(int start, int end) {
    return (1U << min(max(end - start + kWarp - 1, 0) / kWarp, 16)) - 1;
  }
};

// Only for a call whose mailboxes are usable(), and that all of the block's threads know to be running.
class PacketCall {
 public:
  __device__ PacketCall(FusedCall& steps, bool sends_headers)
      : steps_(steps), sends_headers_(sends_headers) {}

  // Each peer's, once all_agree has returned true.
  __device__ static PacketHeader* headers() {
    __shared__ std::uint64_t found[kMostPacketRanks];
    return reinterpret_cast<PacketHeader*>(found);
  }

  // A barrier. Returns whether the call goes by packets.
  __device__ bool all_agree(int tokens) const {
    const Mailboxes& mailboxes = steps_.mailboxes();
    bool met = true;
    if (is_header_warp()) {
      if (sends_headers_)
        mailboxes.send_header({steps_.signature(), static_cast<std::int16_t>(tokens)}, lane_index(), kWarp);
      met = steps_.poll(mailboxes.all_headers(steps_.signature(), headers()), kUnchecked);
    }
    if (!steps_.go_on_if(met)) return false;
    const auto agrees = [&](int peer) { return peer >= steps_.at().shape().ranks || headers()[peer].agrees; };
    if (!__all_sync(kAllLanes, agrees(lane_index()) && agrees(kWarp + lane_index()))) return false;
    // All blocks of all ranks are resident, so the next kernel may take SMs.
    let_next_kernel_start();
    return true;
  }

  // After a barrier that follows the block's last packet. Returns true in one thread, which may then change
  // what all blocks read at their start.
  __device__ bool finish_sending() const {
    if (!is_header_warp() || !is_last_block(steps_.at().own().control().blocks_done)) return false;
    steps_.mailboxes().send_trailer(lane_index(), kWarp);
    if (lane_index() == 0) steps_.mailboxes().count_by_packets(steps_.box());
    return lane_index() == 0;
  }

  // All of the thread's reads are in flight together.
  template <int kCount>
  __device__ static void peek(Packet (&found)[kCount], const PacketPlaces& places) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) found[i] = load_packet_if(places.at(i), places.has(i));
  }

  // The same until all have come, unless `found` has them already. Returns false, and kLostPayload, if the
  // exchange has stopped.
  template <int kCount>
  __device__ bool receive(Packet (&found)[kCount], const PacketPlaces& places, int sender) const {
    constexpr int kQuickTries = 32;
    const Tag tag = steps_.mailboxes().tag();
#pragma unroll 1
    for (int tries = 0;; ++tries) {
      unsigned late = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) late |= found[i].tag != tag ? 1U << i : 0;
      late &= places.wanted;
      if (late == 0) return true;
      if (tries >= kQuickTries &&
          !await_late_packet(steps_.at(), steps_.box(), *places.at(lowest_bit(late)), tag, sender))
        break;
      peek(found, places);
    }
#pragma unroll
    for (Packet& packet : found) packet.payload = kLostPayload;
    return false;
  }

 private:
  FusedCall& steps_;
  bool sends_headers_;
};

}  // namespace tokenyard::gpu
