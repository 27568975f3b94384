// Both halves of a dispatch on the CPU.
#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "core/cpu.h"
#include "exchange/cpu/rows.h"
#include "exchange/cpu/single_thread.h"
#include "exchange/protocol/dispatch_plan.h"
#include "formats/values.h"

namespace tokenyard::cpu {
namespace {

void plan(const DispatchCall& call) {
  const Endpoint& at = call.at;
  const Shape& shape = at.shape();
  std::vector<int> rows_per_expert(shape.physical_experts);
  const ExpertMap expert_map = at.expert_map();
  for (int peer = 0; peer < shape.ranks; ++peer) {
    std::fill_n(at.metadata_for(peer).wanted(at.rank), ceil_div(call.tokens, 32), 0U);
  }
  for (int token = 0; token < call.tokens; ++token) {
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int expert = publish_expert(call, expert_map, token, slot);
      if (expert < 0) continue;
      at.own_box().records(token)[slot].index = rows_per_expert[expert]++;
      at.metadata_for(at.layout.partition.owner(expert)).wanted(at.rank)[token / 32] |= 1U << (token % 32);
    }
  }
  plan_expected_sums(call, expert_map, 0, 1);
  publish_counts(call, rows_per_expert.data(), 0, 1);
}

// Calls body(plane) for each plane that the call's rows have.
template <class Body>
void for_each_plane(const DispatchCall& call, Body body) {
  for (int plane = 0; plane < kPlanes && call.shape.count[plane] > 0; ++plane) body(plane);
}

void copy_plane(const DispatchCall& call, int plane, Row from, Row to) {
  copy(from, call.shape.dtype[plane], call.shape.count[plane], to);
}

void clear_row(const DispatchCall& call, int row) {
  std::array<std::byte, 4> zero{};
  for_each_plane(call,
                 [&](int plane) { copy_plane(call, plane, {zero.data(), 0}, call.rows.of[plane].row(row)); });
  if (call.row_weights) call.row_weights.row(row).at<float>(0) = 0;
}

int place_token(const DispatchCall& call, const RecvToken& recv, int slot, bool unplaced) {
  const bool first = unplaced && TokenSlot(call, recv, slot).group >= 0;
  return call.route.rows(recv.source, recv.token)[slot] = first ? row_of_token(call, recv) : kElsewhere;
}

void receive_row(const DispatchCall& call, const RecvToken& recv, int row) {
  for_each_plane(call, [&](int plane) {
    const Row from = call.source_row(recv, plane);
    if (plane != kScales || !call.outputs.exponents)
      return copy_plane(call, plane, from, call.rows.of[plane].row(row));
    for (int block = 0; block < call.shape.count[kScales]; ++block)
      store_exponent(exponents_of(call, row), block, from.at<std::uint32_t>(block));
  });
  for (int slot = 0; call.by_token && slot < call.at.shape().top_k; ++slot)
    TokenSlot(call, recv, slot).describe(call.outputs, row, slot);
}

void clear_gaps(const DispatchCall& call) {
  for (int group = 0; group < call.at.groups(); ++group) {
    const Gap gap = gap_after(call.route, group, call.capacity);
    for (int row = gap.begin; row < gap.end; ++row) clear_row(call, row);
  }
}

Row plane_of(const DispatchCall& call, PacketRow& row, int plane) {
  return {row.data() + outbox_offset(call.shape, plane), size_of(call.shape.dtype[plane])};
}

// Plans the route from the sources' packets. Returns their slots, as [ranks, kMostPacketTokens, top_k].
std::vector<RecvSlot> plan_packets(const DispatchCall& call, const Mailboxes& mailboxes,
                                   const PacketHeader* headers) {
  const Endpoint& at = call.at;
  const TokenPackets packets(call);
  const std::size_t ranks = at.shape().ranks, top_k = at.shape().top_k;
  std::vector<std::int32_t> tokens(ranks), counts(ranks * at.groups());
  std::vector<std::uint32_t> wanted(ranks);
  std::vector<RecvSlot> slots(ranks * kMostPacketTokens * top_k);
  const PacketMetadata unpacked{tokens.data(), counts.data(), wanted.data(), at.groups()};
  for (int source = 0; source < at.shape().ranks; ++source) {
    tokens[source] = headers[source].tokens;
    for (int token = 0; token < tokens[source]; ++token) {
      for (std::size_t slot = 0; slot < top_k; ++slot) {
        const auto [expert, weight] =
            same_bits<SlotPayload>(load_packet(packets.slots(mailboxes.own(), source, token)[slot]).payload);
        const int group = at.layout.partition.group(expert, at.rank);
        if (group < 0) continue;
        slots[(source * kMostPacketTokens + token) * top_k + slot] = {
            group, {unpacked.counts(source)[group]++, weight}};
        wanted[source] |= 1U << token;
      }
    }
  }
  const Interrupt never_waits;
  SingleThread threads(never_waits);
  plan_route(threads, call, [&](int /*source*/) { return unpacked; });
  return slots;
}

}  // namespace

void send(const DispatchCall& call, int threads) {
  const Endpoint& at = call.at;
  if (call.plan) plan(call);
  publish_weights(call, 0, 1);
  if (!call.fills_outbox()) return;
  for_each_row(call.tokens, at.shape().hidden, threads, [&](int token) {
    if (call.quantize.format != Format::kPlain)
      return quantize_row(call.quantize, token, at.own_box().row(token));
    for_each_plane(call, [&](int plane) {
      copy_plane(call, plane, call.x.of[plane].row(token), call.outbox_row(at.own_box(), token, plane));
    });
  });
}

void receive(const DispatchCall& call, int threads) {
  const Shape& shape = call.at.shape();
  const RecvList list = call.chunk.list(call.route);
  for_each_row(list.count, shape.hidden, threads, [&](int index) {
    const RecvToken& recv = list.tokens[index];
    if (!call.chunk.takes(recv)) return;
    call.at.count(kBytesRead, recv.source, call.wire_bytes);
    bool first = call.plan;
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int row =
          call.by_token && call.plan
              ? place_token(call, recv, slot, first)
              : receive_slot(call, recv, slot, read_slot(call, call.at.box_of(recv.source), recv, slot),
                             call.at.own().first_rows(recv.source));
      if (row == kElsewhere) continue;
      if (std::exchange(first, false))
        call.route.recv_tokens()[index].place = shape.place(call.at.rank, slot);
      if (row >= 0) receive_row(call, recv, row);
    }
  });
  if (call.by_token && call.chunk.last) describe_spare_rows(call, call.route.header().rows_needed, 0, 1);
  if (call.chunk.last) clear_gaps(call);
}

void send_packets(const DispatchCall& call, const Mailboxes& mailboxes) {
  const Endpoint& at = call.at;
  const TokenPackets packets(call);
  const ExpertMap expert_map = at.expert_map();
  PacketRow row(packets.row_packets());
  for (int token = 0; token < call.tokens; ++token) {
    if (call.quantize.format != Format::kPlain) {
      quantize_row(quantizing_into(call, row.data(), 0), token, 0);
    } else {
      for_each_plane(call, [&](int plane) {
        copy_plane(call, plane, call.x.of[plane].row(token), plane_of(call, row, plane));
      });
    }
    RankSet owners;
    for (int slot = 0; slot < at.shape().top_k; ++slot) {
      const SlotPayload payload{read_expert(call, expert_map, token, slot), weight_of(call, token, slot)};
      if (payload.expert >= 0) owners.add(at.layout.partition.owner(payload.expert));
      for (int peer = 0; peer < at.shape().ranks; ++peer) {
        store_packet(packets.slots(mailboxes.of(peer), at.rank, token)[slot],
                     same_bits<std::uint64_t>(payload), mailboxes.tag());
      }
    }
    for (int peer = 0; peer < at.shape().ranks; ++peer) {
      if (owners.has(peer)) row.send(packets.row(mailboxes.of(peer), at.rank, token), mailboxes.tag());
    }
  }
  plan_expected_sums(call, expert_map, 0, 1);
}

void receive_packets(const DispatchCall& call, const Mailboxes& mailboxes, const PacketHeader* headers,
                     CallNumber number) {
  const Shape& shape = call.at.shape();
  const TokenPackets packets(call);
  const std::vector<RecvSlot> slots = plan_packets(call, mailboxes, headers);
  report_route(call, number);
  PacketRow received(packets.row_packets());
  for (RecvToken& recv : std::span(call.route.recv_tokens(), call.route.header().recv_tokens)) {
    call.at.count(kBytesRead, recv.source, call.wire_bytes);
    received.receive(packets.row(mailboxes.own(), recv.source, recv.token));
    const int first = (recv.source * kMostPacketTokens + recv.token) * shape.top_k;
    // Backwards, so that the first slot here gives the place.
    for (int slot = shape.top_k - 1; slot >= 0; --slot) {
      const int row =
          receive_slot(call, recv, slot, slots[first + slot], call.at.own().first_rows(recv.source));
      if (row != kElsewhere) recv.place = shape.place(call.at.rank, slot);
      if (row < 0) continue;
      for_each_plane(call, [&](int plane) {
        copy_plane(call, plane, plane_of(call, received, plane), call.rows.of[plane].row(row));
      });
    }
  }
  clear_gaps(call);
}

}  // namespace tokenyard::cpu
