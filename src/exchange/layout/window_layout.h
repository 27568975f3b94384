// A window is the memory of one rank that its peers have mapped. All windows of an exchange have one layout.
//
//   section       written by  read by    holds
//   control       the owner   all        call numbers, a heartbeat, and whether and why the rank has stopped
//   heartbeats    the owner   the owner  each peer's heartbeat, as a long wait sampled it
//   peers         the owner   the owner  where this rank has mapped each window
//   counters      the owner   the owner  rows for each local expert, and bytes and waiting for each peer
//   first rows    the owner   the owner  the first row of each source in each group, or of each 32 tokens
//   expert map    the owner   the owner  the table of placement/replicas.h
//   flags         each peer   the owner  for each buffer, what the peer last sent and offered
//   votes         each peer   the owner  whether the peer's inputs need gradients
//   weight flags  each peer   the owner  the last combine whose source weights the peer has published
//   groups sent   each peer   the owner  in a pipelined layer, how many groups' rows the peer has sent
//   headers       each peer   the owner  whether the peer sends packets in a call, and that it has sent all
//   metadata      each peer   the owner  the peer's `tokens`, `counts` by local expert, and `wanted` bitmap
//   pushed        each peer   the owner  the peer's first weights, in a combine that has them at the source
//   mailboxes     each peer   the owner  the packets of a call of a few tokens: see protocol/mailbox.h
//   weights       the owner   all        the rest of those weights
//   slots         the owner   all        each slot's expert, weight, and index among this rank's rows for it
//   outbox        the owner   all        the tokens of a dispatch
//   inbox         each peer   the owner  the sums of a combine
//
// Flags, votes, metadata and the last three have `in_flight` buffers each. return_layout.h has what follows.
//
// The sections before the flags are the owner's private state. A window may be in host memory, so on one host
// the owner keeps them in its device's memory instead, and copies to the window only what peers need of
// `control`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "exchange/layout/control.h"
#include "exchange/layout/packet.h"
#include "exchange/layout/shape.h"
#include "formats/scaling.h"
#include "placement/partition.h"

namespace tokenyard {

enum PeerCounter : std::uint8_t { kBytesRead, kBytesWritten, kNanosecondsWaited };
inline constexpr int kPeerCounters = 3;

struct alignas(8) SlotRecord {
  std::int32_t index;
  float weight;
};

// Packets double the bytes on the link, so they pay only in small calls. A mailbox has room for 8 tokens of
// 7168 bfloat16 values from each of 8 ranks. A receiver keeps all slots in shared memory, and one word for
// each source's tokens.
inline constexpr int kMostMailboxPackets = 120 * 1024;
inline constexpr int kMostPacketRanks = 64;
inline constexpr int kMostPacketTokens = 32;
inline constexpr int kMostPacketSlots = 4096;
inline constexpr int kMostPushedWeightTokens = 512;

struct WindowLayout {
  Shape shape;
  ExpertPartition partition;
  int most_groups = 0;         // The most local experts that there is room for.
  int token_words = 0;         // 32-bit words in a bitmap of tokens.
  std::int64_t row_bytes = 0;  // Room for a row in any format. 0 if there is no outbox or inbox.
  std::int64_t sent = 0, offered = 0, heartbeats = 0, peers = 0, counters = 0, votes = 0;
  std::int64_t tokens = 0, counts = 0, wanted = 0, first_rows = 0, expert_map = 0;
  std::int64_t experts = 0, records = 0, outbox = 0, inbox = 0;
  std::int64_t weight_flags = 0, first_tokens = 0, weights = 0;
  std::int64_t groups_sent = 0, headers = 0, trailers = 0, pushed_weights = 0, mailboxes = 0;
  int packet_tokens = 0;    // The most that a rank sends by packets, if its rows are narrow enough.
  int mailbox_packets = 0;  // 0 if no call goes by packets.
  int weight_packets = 0;   // From each source.
  std::int64_t private_bytes = 0, bytes = 0;

  WindowLayout() = default;

  WindowLayout(const Shape& of, int bytes_per_row)
      : shape(of),
        partition(of.physical_experts, of.ranks),
        most_groups(partition.most()),
        token_words(ceil_div(of.max_tokens, 32)),
        row_bytes(bytes_per_row) {
    const auto take = [this](std::int64_t size) {
      const std::int64_t start = bytes;
      bytes += round_up<std::int64_t>(size, 128);
      return start;
    };
    const std::int64_t ranks = shape.ranks;
    const std::int64_t all_ranks = ranks * shape.in_flight;
    const std::int64_t all_tokens = std::int64_t{shape.max_tokens} * shape.in_flight;
    if (row_bytes != 0 && !shape.relayed) size_packets();
    take(sizeof(Control));
    heartbeats = take(ranks * 4);
    peers = take(ranks * 8);
    counters = take((kPeerCounters * ranks + most_groups) * 8);
    first_rows = take(ranks * most_groups * 4);
    first_tokens = take(ranks * token_words * 4);
    expert_map = take(shape.experts * 4 + shape.physical_experts * 2);
    private_bytes = bytes;
    sent = take(kBoxes * all_ranks * std::int64_t{sizeof(Signal)});
    offered = take(kBoxes * all_ranks * std::int64_t{sizeof(Signal)});
    votes = take(kBoxes * all_ranks);
    weight_flags = take(ranks * 4);
    groups_sent = take(kBoxes * ranks * std::int64_t{sizeof(Signal)});
    headers = take(2 * ranks * std::int64_t{sizeof(Packet)});
    trailers = take(ranks * std::int64_t{sizeof(Tag)});
    tokens = take(all_ranks * 4);
    counts = take(all_ranks * most_groups * 4);
    wanted = take(all_ranks * token_words * 4);
    pushed_weights = take(2 * ranks * weight_packets * std::int64_t{sizeof(Packet)});
    mailboxes = take(2 * std::int64_t{sizeof(Packet)} * mailbox_packets);
    weights = take(std::int64_t{2} * shape.max_tokens * shape.top_k * 4);
    experts = take(all_tokens * shape.top_k * 2);
    records = take(all_tokens * shape.top_k * std::int64_t{sizeof(SlotRecord)});
    // Rows that start half way through 256 bytes move about 1% more slowly.
    if (row_bytes != 0) bytes = round_up<std::int64_t>(bytes, 1024);
    outbox = take(round_up<std::int64_t>(all_tokens * row_bytes, 1024));
    inbox = take(all_tokens * shape.places() * row_bytes);
  }

 private:
  void size_packets() {
    weight_packets = ceil_div(std::min(shape.max_tokens, kMostPushedWeightTokens) * shape.top_k, 2);
    if (shape.ranks > kMostPacketRanks) return;
    packet_tokens =
        std::min({shape.max_tokens, kMostPacketTokens, kMostPacketSlots / shape.ranks / shape.top_k});
    const int token = packets_for(shape.top_k * kPayloadBytes) + packets_for(static_cast<int>(row_bytes));
    mailbox_packets =
        std::min(std::max(shape.ranks, shape.places()) * packet_tokens * token, kMostMailboxPackets);
  }
};

// In the outbox, a row's planes follow one another, each on 16 bytes. With kPlanes, the size of them all.
TY_HD int outbox_offset(const RowShape& shape, int plane) {
  int offset = 0;
  for (int before = 0; before < plane; ++before) offset += round_up(shape.bytes(before), 16);
  return offset;
}

// A window, seen at one of its buffers.
class WindowView {
 public:
  // The owner's own view has its private state `private_offset` bytes from the window.
  TY_HD WindowView(std::byte* base, const WindowLayout& layout, int buffer, std::int64_t private_offset = 0)
      : base_(base), private_offset_(private_offset), layout_(layout), buffer_(buffer) {}

  // The one that the owner works with, and the one that its peers reach. They may be the same.
  TY_HD Control& control() const { return *private_section<Control>(0); }
  TY_HD Control& shared_control() const { return *section<Control>(0); }

  TY_HD Overflow& overflow() const { return shared_control().overflows[buffer_]; }

  // One entry per peer.
  TY_HD Signal* sent(Box box) const { return section<Signal>(layout_.sent, buffer_ * kBoxes + box, ranks()); }
  TY_HD Signal* offered(Box box) const {
    return section<Signal>(layout_.offered, buffer_ * kBoxes + box, ranks());
  }
  TY_HD Signal* groups_sent(Box box) const { return section<Signal>(layout_.groups_sent, box, ranks()); }
  TY_HD CallNumber* weight_flags() const { return section<CallNumber>(layout_.weight_flags); }
  TY_HD std::uint32_t* heartbeats_seen() const { return private_section<std::uint32_t>(layout_.heartbeats); }
  TY_HD std::byte** peers() const { return private_section<std::byte*>(layout_.peers); }
  TY_HD std::int32_t* tokens() const { return section<std::int32_t>(layout_.tokens, buffer_, ranks()); }
  TY_HD std::uint64_t* counters(PeerCounter counter) const {
    return private_section<std::uint64_t>(layout_.counters, counter, ranks());
  }
  TY_HD bool* votes(Box box) const { return section<bool>(layout_.votes, buffer_ * kBoxes + box, ranks()); }

  // One entry per local expert.
  TY_HD std::uint64_t* row_counters() const {
    return private_section<std::uint64_t>(layout_.counters, kPeerCounters, ranks());
  }

  // One entry per local expert: how many rows `source` has for it, and where the owner puts the first.
  TY_HD std::int32_t* counts(int source) const {
    return section<std::int32_t>(layout_.counts, metadata_line(source), layout_.most_groups);
  }
  TY_HD std::int32_t* first_rows(int source) const {
    return private_section<std::int32_t>(layout_.first_rows, source, layout_.most_groups);
  }

  // One bit per token of `source`, set if it has a slot on the owner.
  TY_HD std::uint32_t* wanted(int source) const {
    return section<std::uint32_t>(layout_.wanted, metadata_line(source), layout_.token_words);
  }

  // For each word of those bits, how many tokens come before it, by source and token.
  TY_HD std::int32_t* first_tokens(int source) const {
    return private_section<std::int32_t>(layout_.first_tokens, source, layout_.token_words);
  }

  // There are two tables of each. A packet has the weights of two slots.
  TY_HD float* weights(Tag weight_call, int token) const {
    return section<float>(layout_.weights, table_of(weight_call) * layout_.shape.max_tokens + token,
                          layout_.shape.top_k);
  }
  TY_HD Packet* pushed_weights(Tag weight_call, int source) const {
    return section<Packet>(layout_.pushed_weights, table_of(weight_call) * ranks() + source,
                           layout_.weight_packets);
  }

  // There are two mailboxes. Headers and trailers have one entry per peer.
  TY_HD Packet* mailbox(std::uint32_t index) const {
    return section<Packet>(layout_.mailboxes, index, layout_.mailbox_packets);
  }
  TY_HD Packet* headers(std::uint32_t index) const {
    return section<Packet>(layout_.headers, index, ranks());
  }
  TY_HD Tag* trailers() const { return section<Tag>(layout_.trailers); }

  // One entry per slot. A peer reads all of a token's experts, but only its own slots' records.
  TY_HD std::int16_t* experts(int token) const {
    return section<std::int16_t>(layout_.experts, row(token), layout_.shape.top_k);
  }
  TY_HD SlotRecord* records(int token) const {
    return section<SlotRecord>(layout_.records, row(token), layout_.shape.top_k);
  }

  // A token's index among those of all buffers.
  TY_HD std::int64_t row(int token) const { return std::int64_t{buffer_} * layout_.shape.max_tokens + token; }

  TY_HD std::byte* outbox(int token) const {
    return section<std::byte>(layout_.outbox, row(token), layout_.row_bytes);
  }
  TY_HD std::byte* inbox(int token, int place) const {
    return section<std::byte>(layout_.inbox, row(token) * layout_.shape.places() + place, layout_.row_bytes);
  }

  // The section at `offset` as an array [lines, line_length], and the start of one `line` of it.
  template <class T>
  TY_HD T* section(std::int64_t offset, std::int64_t line = 0, std::int64_t line_length = 0) const {
    return reinterpret_cast<T*>(base_ + offset) + line * line_length;
  }

  template <class T>
  TY_HD T* private_section(std::int64_t offset, std::int64_t line = 0, std::int64_t line_length = 0) const {
    return section<T>(private_offset_ + offset, line, line_length);
  }

  TY_HD int buffer() const { return buffer_; }

 private:
  TY_HD static std::int64_t table_of(Tag weight_call) { return static_cast<std::int64_t>(weight_call % 2); }
  TY_HD int ranks() const { return layout_.shape.ranks; }
  TY_HD int metadata_line(int source) const { return buffer_ * ranks() + source; }

  std::byte* base_;
  std::int64_t private_offset_;
  const WindowLayout& layout_;
  int buffer_;
};

}  // namespace tokenyard
