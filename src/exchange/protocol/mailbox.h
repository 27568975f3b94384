// A call of a few tokens can cross the link just once, with no fence: each rank pushes packets straight into
// its peers' mailboxes. Both back ends run this code.
//
// That takes every rank, and a rank knows only its own batch. So in every call each rank sends each peer a
// header, which says that it sends packets or that it declines to. The call goes by packets if all headers
// say so, with one signature. Otherwise the packets are ignored, and all ranks take the steps of
// sequencing.h, whose open declines. All ranks read the same headers, so they all decide alike.
//
// A window has two mailboxes, and the ranks change to the other after each call that went by packets. Nobody
// waits for one to be free: a rank that has a peer's header knows that the peer has finished the call before.
// A rank declines while it has a pending call. So when it sends, the packets of all earlier calls have
// landed.
#pragma once

#include <cstdint>

#include "core/number.h"
#include "exchange/protocol/endpoint.h"

namespace tokenyard {

// What a rank that sends packets tells its peers.
struct alignas(8) PacketHeader {
  Signature signature = 0;
  std::int16_t tokens = 0;
  bool vote = false;
  bool agrees = false;  // Set by the reader, if the peer sends packets for the same call.
};

// One call's use of the mailboxes. Make it before the call changes the control section.
class Mailboxes {
 public:
  TY_HD explicit Mailboxes(const Endpoint& at)
      : at_(at),
        tag_(at.own().control().all_calls + 1),
        index_((at.own().control().packet_calls[kOutbox] + at.own().control().packet_calls[kInbox]) % 2),
        usable_(at.own().control().pending_calls == 0) {}

  TY_HD bool usable() const { return usable_; }
  TY_HD Tag tag() const { return tag_; }
  TY_HD Packet* of(int rank) const { return at_.peer(rank).mailbox(index_); }
  TY_HD Packet* own() const { return at_.own().mailbox(index_); }

  // These three write to peers first, first + step, and so on. A header's tag is odd if its rank declines.
  TY_HD void send_header(const PacketHeader& header, int first, int step) const {
    write_header(same_bits<std::uint64_t>(header), 2 * tag_, first, step);
  }
  TY_HD void decline(int first, int step) const {
    if (at_.layout.mailbox_packets != 0) write_header(kNoHeader, 2 * tag_ + 1, first, step);
  }

  // After the call's last packet. On a GPU it has no fence, and serves only to blame the right rank.
  TY_HD void send_trailer(int first, int step) const {
    for (int peer = first; peer < at_.shape().ranks; peer += step)
      store_unfenced(at_.peer(peer).trailers()[at_.rank], tag_);
  }

  // Counts the call. One lane calls one of these, once no other has yet to make its Mailboxes.
  TY_HD void count_declined() const { at_.own().control().all_calls = tag_; }
  TY_HD void count_by_packets(Box box) const {
    at_.own().control().all_calls = tag_;
    ++at_.own().control().packet_calls[box];
  }

  // A condition for PeerWait: every peer's header has come. It leaves them in `found`. The header of a later
  // call in this mailbox means that this one did not go by packets.
  struct AllHeaders {
    Packet* headers;
    Tag tag;
    Signature signature;
    PacketHeader* found;

    TY_HD bool missing(int peer) const {
      const Packet packet = load_packet(headers[peer]);
      auto header = same_bits<PacketHeader>(packet.payload);
      header.agrees = packet.tag == kGone || (packet.tag == 2 * tag && header.signature == signature);
      found[peer] = header;
      return packet.tag < 2 * tag;
    }
  };

  TY_HD AllHeaders all_headers(Signature signature, PacketHeader* found) const {
    return {at_.own().headers(index_), tag_, signature, found};
  }

 private:
  static constexpr std::uint64_t kNoHeader = ~std::uint64_t{0};  // No call has its signature.

  TY_HD void write_header(std::uint64_t payload, Tag tag, int first, int step) const {
    for (int peer = first; peer < at_.shape().ranks; peer += step)
      store_packet(at_.peer(peer).headers(index_)[at_.rank], payload, tag);
  }

  const Endpoint& at_;
  Tag tag_;
  std::uint32_t index_;
  bool usable_;
};

}  // namespace tokenyard
