// The steps that move rows on the CPU. None of them waits for a peer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "exchange/protocol/packet_calls.h"

namespace tokenyard::cpu {

void send(const DispatchCall& call, int threads);
void receive(const DispatchCall& call, int threads);
void send(const CombineCall& call, int threads);
void receive(const CombineCall& call, int threads);

// The same by packets, which are too few to be worth more threads. `number` is the dispatch's user_number.
void send_packets(const DispatchCall& call, const Mailboxes& mailboxes);
void receive_packets(const DispatchCall& call, const Mailboxes& mailboxes, const PacketHeader* headers,
                     CallNumber number);
void send_packets(const CombineCall& call, const Mailboxes& mailboxes);
void receive_packets(const CombineCall& call, const Mailboxes& mailboxes);

// A row as the payloads of its packets.
class PacketRow {
 public:
  explicit PacketRow(int packets) : payloads_(packets) {}

  std::byte* data() { return reinterpret_cast<std::byte*>(payloads_.data()); }

  void send(Packet* to, Tag tag) const {
    for (const std::uint64_t payload : payloads_) store_packet(*to++, payload, tag);
  }
  void receive(Packet* from) {
    for (std::uint64_t& payload : payloads_) payload = load_packet(*from++).payload;
  }

 private:
  std::vector<std::uint64_t> payloads_;
};

}  // namespace tokenyard::cpu
