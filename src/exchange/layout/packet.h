// A packet is 8 bytes of data and a tag that names their call, written and read in one access. A reader that
// finds the tag has the data, so the writer needs no fence and no flag, as in NCCL's LL protocol. Tags have
// 64 bits and only grow, so one that an earlier call left is never taken for a later one.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tokenyard {

using Tag = std::uint64_t;  // From 1. A fresh window's packets have 0.

struct alignas(16) Packet {
  std::uint64_t payload;
  Tag tag;
};

inline constexpr int kPayloadBytes = 8;

// Runs of packets start on 128 bytes.
inline constexpr int kLinePackets = 8;

TY_HD int packets_for(int bytes) { return round_up(ceil_div(bytes, kPayloadBytes), kLinePackets); }

// A GPU's accesses of 16 bytes are atomic. The CPU orders the two halves instead.
TY_HD void store_packet(Packet& place, std::uint64_t payload, Tag tag) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .b128 p; mov.b128 p, {%1, %2}; st.relaxed.sys.global.b128 [%0], p; }" ::"l"(&place),
               "l"(payload), "l"(tag));
#else
  store_release(place.payload, payload);
  store_release(place.tag, tag);
#endif
}

// Zeros, unless it is `wanted`. On a GPU an `if` around each of several loads would make
// some wait for others.
TY_HD Packet load_packet_if(Packet* place, bool wanted) {
  Packet found{};
#ifdef __CUDA_ARCH__
  asm volatile(
      "{ .reg .b128 p; .reg .pred q; mov.b128 p, {%0, %1}; setp.ne.s32 q, %3, 0; "
      "@q ld.relaxed.sys.global.b128 p, [%2]; mov.b128 {%0, %1}, p; }"
      : "+l"(found.payload), "+l"(found.tag)
      : "l"(place), "r"(wanted ? 1 : 0));
#else
  if (!wanted) return found;
  found.tag = load_acquire(place->tag);
  found.payload = load_acquire(place->payload);
#endif
  return found;
}

TY_HD Packet load_packet(Packet& place) { return load_packet_if(&place, true); }

}  // namespace tokenyard
