// If the exchange crosses hosts, a rank has a staging area past its window:
//
//   section         holds
//   relay windows   a window for each source, on another host, that this rank relays
//   tables          which rank is where
//   messages        an incoming one for each of those sources, then the outgoing ones
//
// The outgoing messages are in staging slots. A pending call has one slot, with a message for each other
// host.
//
// A message has the tokens of one call that have a slot on one other host, in their order. A dispatch sends
// it from the source to the relay, and a combine sends it back as a reply. These parts of it cross the
// network, as far as they are filled:
//
//   part      in a dispatch                  in a reply
//   header    always                         always
//   records   each slot's index and weight   in their place, any values that a combine returns
//   experts   of a new route
//   rows      the tokens                     a sum for each, or if `invariant` a row a slot
#pragma once

#include <cstddef>
#include <cstdint>

#include "exchange/layout/return_layout.h"
#include "exchange/layout/route_layout.h"

namespace tokenyard {

// What a call does in the relay windows. In a header, kStop says that its sender has stopped.
enum class RelayOp : std::uint8_t { kStop, kNewRoute, kAlongRoute, kCombine, kReturn, kShares };

struct alignas(16) MessageHeader {
  RelayOp op = RelayOp::kStop;
  bool vote = false;  // In a reply, whether any rank of the relay's host has voted.
  bool sized_on_host = false;
  CallNumber call = 0;
  Signature signature = 0;
  std::int32_t max_tokens = 0;  // As in Job.
  std::int32_t tokens = 0;
  std::int32_t rows = 0;
  Overflow overflow{};  // In a reply.
};

// A token in a message.
struct RelayedToken {
  std::uint64_t slots;  // A bit for each that is on the message's host.
  std::int32_t token;
  std::int32_t first_row;
};

struct MessageLayout {
  static constexpr std::int64_t kHeaderStep = 64;

  int top_k = 0;
  std::int64_t relayed_tokens = 2 * kHeaderStep, places = 0, metadata = 0, records = 0, experts = 0, rows = 0;
  std::int64_t bytes[kBoxes] = {};

  MessageLayout() = default;

  explicit MessageLayout(const WindowLayout& layout) : top_k(layout.shape.top_k) {
    const std::int64_t tokens = layout.shape.max_tokens;
    places = relayed_tokens + tokens * std::int64_t{sizeof(RelayedToken)};
    metadata = places + tokens * 8;
    const std::int64_t metadata_bytes =
        std::int64_t{layout.shape.ranks} * (layout.most_groups + layout.token_words) * 4;
    rows = round_up<std::int64_t>(metadata + metadata_bytes + slots_bytes(tokens), 128);
    place_slots(tokens);
    bytes[kOutbox] = round_up<std::int64_t>(rows + tokens * layout.row_bytes, 128);
    bytes[kInbox] =
        round_up<std::int64_t>(rows + tokens * (layout.shape.invariant ? top_k : 1) * layout.row_bytes, 128);
  }

  // The records and experts of this many tokens end where the rows start, so that the three travel as one.
  void place_slots(std::int64_t tokens) {
    experts = rows - experts_bytes(tokens);
    records = rows - slots_bytes(tokens);
  }

  // The most that crosses the network in one call.
  std::int64_t most_bytes() const { return std::int64_t{sizeof(MessageHeader)} + bytes[kInbox] - records; }

 private:
  std::int64_t experts_bytes(std::int64_t tokens) const {
    return round_up<std::int64_t>(tokens * top_k * 2, 16);
  }
  std::int64_t slots_bytes(std::int64_t tokens) const {
    return experts_bytes(tokens) +
           round_up<std::int64_t>(tokens * top_k * std::int64_t{sizeof(SlotRecord)}, 16);
  }
};

class MessageView {
 public:
  TY_HD MessageView(std::byte* base, const MessageLayout& layout, int row_bytes)
      : base_(base), layout_(layout), row_bytes_(row_bytes) {}

  // The source writes the first, and the relay the second.
  TY_HD MessageHeader* header() const { return at<MessageHeader>(0); }
  TY_HD MessageHeader* reply() const { return at<MessageHeader>(MessageLayout::kHeaderStep); }

  TY_HD std::byte* row(std::int64_t index) const { return base_ + layout_.rows + index * row_bytes_; }

  // One entry per slot. A slot on another host counts as unused.
  TY_HD SlotRecord* records(std::int64_t token) const {
    return at<SlotRecord>(layout_.records) + token * layout_.top_k;
  }
  TY_HD float* values(std::int64_t token) const { return at<float>(layout_.records) + token * layout_.top_k; }
  TY_HD std::int16_t* experts(std::int64_t token) const {
    return at<std::int16_t>(layout_.experts) + token * layout_.top_k;
  }

  // These do not travel. The last two are the relay's: for each token a bit for each inbox place that has a
  // sum, and room to work out the peers' metadata.
  TY_HD RelayedToken* relayed_tokens() const { return at<RelayedToken>(layout_.relayed_tokens); }
  TY_HD std::uint64_t* places() const { return at<std::uint64_t>(layout_.places); }
  TY_HD std::uint32_t* metadata() const { return at<std::uint32_t>(layout_.metadata); }

 private:
  template <class T>
  TY_HD T* at(std::int64_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  std::byte* base_;
  const MessageLayout& layout_;
  int row_bytes_;
};

// Offsets are from the start of the window. The remote hosts are all but this rank's, numbered in order.
struct StagingLayout {
  int remote_hosts = 0;
  int relay_windows = 0;
  int staging_slots = 0;
  MessageLayout message;
  std::int64_t window_step = 0;
  std::int64_t remote_host_of = 0;  // For each rank, the number of its remote host, or -1.
  std::int64_t relays = 0;          // For each remote host, this rank's relay there.
  std::int64_t sources = 0;         // For each relay window, its source.
  std::int64_t spare = 0;           // For reports that nobody reads.
  std::int64_t messages = 0;
  std::int64_t bytes = 0;  // Of all that the rank holds, its window included.

  static constexpr int kSpareBytes = 256;

  // Each pending call has a staging slot. Captured calls have the upper half of them, since a graph may
  // replay while an eager call is pending.
  static int staging_slots_for(int in_flight) { return in_flight == 1 ? 1 : 2 * in_flight; }

  StagingLayout() = default;

  StagingLayout(const WindowLayout& layout, int other_hosts, int relayed_sources)
      : remote_hosts(other_hosts),
        relay_windows(relayed_sources),
        staging_slots(staging_slots_for(layout.shape.in_flight)),
        message(layout) {
    bytes = ReturnLayout(layout).bytes();
    if (remote_hosts == 0) return;
    window_step = round_up<std::int64_t>(bytes, 4096);
    remote_host_of = relay_window(relay_windows);
    relays = remote_host_of + std::int64_t{layout.shape.ranks} * 2;
    sources = relays + std::int64_t{remote_hosts} * 2;
    spare = round_up<std::int64_t>(sources + std::int64_t{relay_windows} * 2, 128);
    messages = spare + kSpareBytes;
    bytes = outgoing(kInbox, staging_slots, 0);
  }

  TY_HD std::int64_t relay_window(int index) const { return (index + 1) * window_step; }
  TY_HD std::int64_t incoming(int index) const { return messages + index * message.bytes[kInbox]; }

  TY_HD std::int64_t outgoing(Box box, int staging_slot, int remote_host) const {
    const std::int64_t first =
        incoming(relay_windows) + (box == kInbox ? message.bytes[kOutbox] * staging_slots * remote_hosts : 0);
    return first + (staging_slot * remote_hosts + remote_host) * message.bytes[box];
  }
};

}  // namespace tokenyard
