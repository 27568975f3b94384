// How a single GPU thread waits for a packet. It does so only once the sender's header or flag has come, so
// the packet is on its way unless the sender has died in the middle of a kernel. On the CPU a flag or a
// trailer is a release, so there the packet has always arrived.
#pragma once

#include <cstdint>

#include "exchange/protocol/sequencing.h"

#ifdef __CUDACC__
#include <cuda/ptx>
#endif

namespace tokenyard {

// The payload of a packet that never came: a NaN in every float, of any width.
inline constexpr std::uint64_t kLostPayload = ~std::uint64_t{0};

// As the sender of a packet: any rank whose trailer has not come.
inline constexpr int kAnySender = -1;

#ifdef __CUDACC__
// If every trailer has come, this rank's memory has lost a write.
__device__ inline void blame_sender(const Endpoint& at, Tag tag, int sender) {
  RankSet& blamed = at.own().control().fault.blamed;
  bool found = false;
  TY_NO_UNROLL
  for (int peer = 0; peer < at.shape().ranks; ++peer) {
    if (sender == kAnySender ? load_unfenced(at.own().trailers()[peer]) >= tag : peer != sender) continue;
    blamed.add(peer);
    found = true;
  }
  if (!found) blamed.add(at.rank);
}

// Returns false once the exchange has stopped. The first thread to reach the deadline stops it. It is
// inline, because a call would spill its callers' registers.
__device__ inline bool await_late_packet(const Endpoint& at, Box box, Packet& place, Tag tag, int sender) {
  Control& control = at.own().control();
  const std::uint64_t start = cuda::ptx::get_sreg_globaltimer();
  while (load_packet(place).tag != tag) {
    if (load_unfenced(control.stopped) != 0) return false;
    const std::uint64_t now = cuda::ptx::get_sreg_globaltimer();
    const double seconds = 1e-9 * static_cast<double>(now - start);
    if (seconds < kQuietSeconds) continue;
    store_unfenced(at.own().shared_control().heartbeat, static_cast<std::uint32_t>(now >> 10));
    if (seconds < at.timeout || atomicExch(&control.giving_up, 1U) != 0) continue;
    blame_sender(at, tag, sender);
    record_stop(at, box, control.calls[box]);
  }
  return true;
}
#endif

TY_HD std::uint64_t await_packet([[maybe_unused]] const Endpoint& at, [[maybe_unused]] Box box, Packet& place,
                                 [[maybe_unused]] Tag tag, [[maybe_unused]] int sender) {
  Packet found = load_packet(place);
#ifdef __CUDA_ARCH__
  for (; found.tag != tag; found = load_packet(place)) {
    if (!await_late_packet(at, box, place, tag, sender)) return kLostPayload;
  }
#endif
  return found.payload;
}

}  // namespace tokenyard
