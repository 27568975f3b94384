// Which dispatches and combines may go by packets, and where their packets lie in a mailbox. Both back ends
// run this code.
#pragma once

#include <algorithm>
#include <cstdint>

#include "exchange/protocol/call.h"

namespace tokenyard {

// What a dispatch sends of each slot, to every peer. So each receiver can count and number its own rows.
struct alignas(8) SlotPayload {
  std::int32_t expert;
  float weight;
};

// In a dispatch each source has an equal part of the mailbox. There a token's slots are followed by its row,
// laid out as in the outbox, which goes only to the ranks that need it.
class TokenPackets {
 public:
  explicit TokenPackets(const DispatchCall& call)
      : slots_(packets_for(call.at.shape().top_k * kPayloadBytes)),
        row_packets_(outbox_offset(call.shape, kPlanes) / kPayloadBytes),
        token_step_(slots_ + round_up(row_packets_, kLinePackets)),
        source_step_(call.at.layout.mailbox_packets / kLinePackets / call.at.shape().ranks * kLinePackets),
        most_tokens_(std::min(call.at.layout.packet_tokens, source_step_ / token_step_)) {}

  bool takes(const DispatchCall& call) const {
    return most_tokens_ > 0 && call.tokens <= most_tokens_ && call.plan && !call.has_other_layout();
  }

  TY_HD int most_tokens() const { return most_tokens_; }
  TY_HD int row_packets() const { return row_packets_; }

  TY_HD Packet* slots(Packet* mailbox, int source, int token) const {
    return mailbox + source * source_step_ + token * token_step_;
  }
  TY_HD Packet* row(Packet* mailbox, int source, int token) const {
    return slots(mailbox, source, token) + slots_;
  }

 private:
  int slots_, row_packets_, token_step_, source_step_, most_tokens_;
};

// What a receiver works out from its sources' slots. It stands for a WindowView's metadata in layout/plan.h.
struct PacketMetadata {
  std::int32_t* source_tokens;
  std::int32_t* source_counts;
  std::uint32_t* source_wanted;  // One word for each source.
  int groups;

  TY_HD std::int32_t* tokens() const { return source_tokens; }
  TY_HD std::int32_t* counts(int source) const { return source_counts + source * groups; }
  TY_HD std::uint32_t* wanted(int source) const { return source_wanted + source; }
};

// A call's job, made to quantise into rows that are `row_step` apart and laid out as in the outbox.
TY_HD QuantizeJob quantizing_into(const DispatchCall& call, std::byte* rows, int row_step) {
  QuantizeJob job = call.quantize;
  for (int plane = 0; plane < kPlanes; ++plane) {
    job.to.of[plane].data = rows + outbox_offset(call.shape, plane);
    job.to.of[plane].row_step = row_step;
  }
  return job;
}

// In a combine the mailbox is laid out like the inbox.
class SumPackets {
 public:
  SumPackets() = default;

  explicit SumPackets(const CombineCall& call)
      : row_packets_(ceil_div(call.wire_bytes, kPayloadBytes)),
        place_step_(packets_for(call.wire_bytes)),
        token_step_(call.at.shape().places() * place_step_),
        most_tokens_(std::min(call.at.layout.packet_tokens, call.at.layout.mailbox_packets / token_step_)) {}

  bool takes(const CombineCall& call) const {
    return most_tokens_ > 0 && call.tokens <= most_tokens_ && call.format == Format::kPlain;
  }

  // The part of that which only the device knows. Packets cannot tell a source that its rows had no room.
  TY_HD bool takes_route(const CombineCall& call) const {
    const RouteHeader& header = call.route.header();
    const bool few = header.recv_tokens <= call.at.shape().ranks * most_tokens_;
    return few && (header.rows_needed <= call.capacity || call.drop);
  }

  // A source with more tokens than there is room for will decline.
  TY_HD bool sends(const CombineCall& call, const RecvToken& recv) const {
    return recv.token < most_tokens_ && call.sends_to(recv.source);
  }

  TY_HD int row_packets() const { return row_packets_; }
  TY_HD int place_step() const { return place_step_; }
  TY_HD Packet* row(Packet* mailbox, int token, int place) const {
    return mailbox + token * token_step_ + place * place_step_;
  }

 private:
  int row_packets_ = 0, place_step_ = 0, token_step_ = 0, most_tokens_ = 0;
};

}  // namespace tokenyard
