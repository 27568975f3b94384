// The control section of a window, in which its owner keeps count of its calls and says why it has stopped,
// and the values of the flags by which ranks signal to each other.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "core/rank_set.h"
#include "exchange/layout/packet.h"
#include "tokenyard/limits.h"

namespace tokenyard {

// Dispatch uses the outbox, with its slots and metadata, and combine uses the inbox. So a Box also stands for
// the kind of a call.
enum Box : std::uint8_t { kOutbox, kInbox };
inline constexpr int kBoxes = 2;

using CallNumber = std::uint32_t;

// What ranks must agree on in a call: see exchange/protocol/signature.h.
using Signature = std::uint32_t;

// The value of a flag: a call's number and its signature. Both arrive in one store, so comparing signatures
// costs no further read.
using Signal = std::uint64_t;

// The flags of an excluded rank hold this for good, and nobody waits for them. No call has such a signature.
inline constexpr Signal kGone = ~Signal{0};

// In place of the number of groups that a pipelined layer has sent the rows for.
inline constexpr int kAllGroups = 0x7fffffff;

TY_HD Signal signal_of(CallNumber call, Signature signature = 0) { return Signal{signature} << 32 | call; }
TY_HD CallNumber call_in(Signal signal) { return static_cast<CallNumber>(signal); }
TY_HD Signature signature_in(Signal signal) { return static_cast<Signature>(signal >> 32); }
TY_HD bool satisfies(Signal found, Signal wanted) { return found == wanted || found == kGone; }

// Two ranks that made different calls, or one whose route was void.
struct Mismatch {
  enum class About : std::uint8_t { kNothing, kOrder, kSignature, kVoidRoute, kCapture, kMaxTokens };

  About about = About::kNothing;
  std::int16_t ranks[2] = {};    // With kOrder, the first is ahead in dispatches.
  Signature signatures[2] = {};  // With kMaxTokens, those numbers instead.

  TY_HD explicit operator bool() const { return about != About::kNothing; }
};

// Ranks that start the same calls in the same order are never ahead in one kind and behind in the other.
// `lead(box)` is how many more calls `peer` has started than `rank`. A lead is read first, since it may be
// moving on.
template <class Lead>
TY_HD Mismatch order_mismatch(int rank, int peer, Lead lead) {
  const auto own = static_cast<std::int16_t>(rank), other = static_cast<std::int16_t>(peer);
  if (lead(kInbox) > 0 && lead(kOutbox) < 0) return {Mismatch::About::kOrder, {own, other}};
  if (lead(kOutbox) > 0 && lead(kInbox) < 0) return {Mismatch::About::kOrder, {other, own}};
  return {};
}

// Why a rank has stopped. With no mismatch, the blamed ranks missed a deadline.
struct Fault {
  RankSet blamed;
  Mismatch mismatch;

  TY_HD void add(const Fault& other) {
    blamed.add(other.blamed);
    if (!mismatch) mismatch = other.mismatch;
  }
  TY_HD explicit operator bool() const { return mismatch || !blamed.empty(); }
};

// What the two halves of one call share on the device.
struct CallState {
  CallNumber call;
  Signature signature;
  CallNumber offer;                   // Combine: the later call that may have this one's buffer.
  Tag weight_call;                    // Combine with source weights: its number among those.
  std::uint8_t buffer_of[kMaxRanks];  // The buffer that each rank has for this call.
};

// A rank that had no room for some rows, and so returned their tokens as NaN.
struct alignas(8) Overflow {
  std::int32_t rank = 0;
  std::int32_t rows_needed = 0;

  TY_HD explicit operator bool() const { return rows_needed != 0; }
};

// What a set-up or a rebalance changes. It is in the window, so that graphs see the change.
struct EpochInfo {
  std::uint32_t epoch = 0;     // Counts set-ups and placements. A route of another epoch is void.
  std::uint32_t looks_up = 0;  // Whether ids go through the window's expert map.
};

// Peers read `started`, `heartbeat`, `stopped`, `fault` and `progress`, and write `overflows`. Those are in
// WindowView::shared_control().
struct Control {
  // Every call reads these first, so they share a cache line.
  CallNumber calls[kBoxes] = {};         // Without those that went by packets.
  CallNumber packet_calls[kBoxes] = {};  // How many did.
  Tag all_calls = 0;                     // Of both kinds, however they went.
  Tag weight_calls = 0;                  // Combines with source weights.
  std::uint32_t pending_calls = 0;       // Between open and meet.
  std::uint32_t stopped = 0;
  EpochInfo epoch_info;
  CallNumber last_offer = 0;
  CallNumber outbox_calls[kMaxInFlight] = {};  // The last call in each buffer of the outbox.

  CallNumber started[kBoxes] = {};  // `calls` and `packet_calls` together, with the running call.
  std::uint32_t heartbeat = 0;      // Changes for as long as the rank is waiting for another.

  // How the blocks of the running kernel agree: which is the last to start and to finish, which buffer of the
  // outbox they fill, and which thread stops the exchange.
  std::uint32_t blocks_started = 0, blocks_done = 0;
  std::uint64_t outbox_claim = 0;
  std::uint32_t giving_up = 0;

  Fault fault;
  CallState state{};  // For a call that is not split.

  // Across hosts: a call's number, and how many of its tokens are ready.
  std::uint64_t progress[kBoxes] = {};

  // For each buffer of the inbox. Peers write it with their sums, and the owner clears it.
  Overflow overflows[kMaxInFlight] = {};
};

}  // namespace tokenyard
