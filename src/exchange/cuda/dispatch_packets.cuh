// A fused dispatch that goes by packets. Each block numbers the slots of all sources for itself, and its
// warps copy pieces of tokens from the mailbox to their rows. A warp's pieces are fixed before the slots are
// known, so it reads its first while they are.
#pragma once

#include <cstdint>

#include "exchange/cuda/dispatch_packet_sender.cuh"
#include "exchange/cuda/slot_planner.cuh"

namespace tokenyard::gpu {

class PacketDispatch {
 public:
  __device__ PacketDispatch(const DispatchCall& call, const PacketPlan& plan, FusedCall& steps)
      : call_(call), at_(call.at), plan_(plan), steps_(steps), packet_call_(steps, starts_last(call.at)) {}

  // Returns false if the call must take its four steps.
  __device__ __forceinline__ bool run(const ExpertMap& expert_map, int route_words) const {
    if (!is_header_warp()) TokenSender(call_, plan_, steps_.mailboxes()).send(expert_map);
    if (!packet_call_.all_agree(call_.tokens)) return false;

    const bool plans = warp_index() < kFusedPlanWarps;
    const WarpShare share(warp_index() - kFusedPlanWarps, kFusedCopyWarps);
    const int tokens = over_sources<true>([](int source) { return PacketCall::headers()[source].tokens; });
    const int pieces = tokens * at_.shape().ranks * plan_.pieces;
    int item = static_cast<int>(share.first);
    Piece piece = piece_at(plans ? pieces : item, tokens);
    Packet data[PacketPlan::kPackets], scales[1];
    PacketCall::peek(data, piece.data);
    PacketCall::peek(scales, piece.scales);
    packet_call_.finish_sending();
    bool complete = true;
    for (int source = warp_index(); source < at_.shape().ranks; source += kFusedPlanWarps + kFusedCopyWarps)
      complete = number_slots(source) && complete;
    if (!steps_.go_on_if(complete)) return false;

    BlockPlan groups(call_, shared_memory(), route_words, kFusedCopyWarps);
    if (plans) {
      groups.make([found = unpacked()](int /*source*/) { return found; }, steps_.user_number());
      if (blockIdx.x == 0 && warp_index() == kFusedPlanWarps - 1) record_totals();
      return true;
    }
    while (item < pieces) {
      if ((*unpacked().wanted(piece.source) >> piece.token & 1U) != 0) receive(piece, data, scales, groups);
      item += share.stride;
      if (item >= pieces) break;
      piece = piece_at(item, tokens);
      scales[0].tag = 0;
#pragma unroll
      for (Packet& packet : data) packet.tag = 0;
    }
    groups.await();
    return true;
  }

 private:
  // One lane's view of a piece of a token. The last pieces, which may have less data, have the first scales.
  struct Piece {
    int source, token, index;
    int first_data, first_scale;  // Packets, counted from the start of each.
    PacketPlaces data, scales;
  };

  __device__ int top_k() const { return at_.shape().top_k; }
  __device__ NumberedSlot* slots(int source, int token) const {
    return PacketPlan::shared<NumberedSlot>(plan_.slots) +
           (source * plan_.packets.most_tokens() + token) * top_k();
  }
  __device__ PacketMetadata unpacked() const {
    const int ranks = at_.shape().ranks;
    auto* words = PacketPlan::shared<std::int32_t>(plan_.metadata);
    return {words, words + ranks, reinterpret_cast<std::uint32_t*>(words + ranks * (1 + at_.groups())),
            at_.groups()};
  }

  // The largest or the sum of value(source).
  template <bool kLargest, class Value>
  __device__ int over_sources(Value value) const {
    const auto of = [&](int source) -> int { return source < at_.shape().ranks ? value(source) : 0; };
    const int low = of(lane_index()), high = of(kWarp + lane_index());
    return kLargest ? __reduce_max_sync(kAllLanes, max(low, high)) : __reduce_add_sync(kAllLanes, low + high);
  }

  // As if every source had that many `tokens`, and all were wanted. An item past the last has no packets.
  __device__ Piece piece_at(int item, int tokens) const {
    const int line = item / at_.shape().ranks, index = line / max(tokens, 1);
    const int source = item - line * at_.shape().ranks, token = line - index * tokens;
    const int data = index * PacketPlan::kPackets * kWarp + lane_index();
    const int scale = (plan_.pieces - 1 - index) * kWarp + lane_index();
    const bool real = index < plan_.pieces && tokens > 0;
    const bool has_scale = real && plan_.data_packets + scale < plan_.packets.row_packets();
    Packet* row = plan_.packets.row(steps_.mailboxes().own(), source, token);
    return {source,
            token,
            index,
            data,
            scale,
            {row + data, kWarp, real ? PacketPlaces::below(data, plan_.data_packets) : 0},
            {row + plan_.data_packets + scale, 0, has_scale ? 1U : 0}};
  }

  // One warp walks a source's slots in order, as SlotPlanner does. Returns false if they never came.
  __device__ bool number_slots(int source) const {
    const int tokens = PacketCall::headers()[source].tokens, count = tokens * top_k();
    std::int32_t* counts = unpacked().counts(source);
#pragma unroll 1
    for (int group = lane_index(); group < at_.groups(); group += kWarp) counts[group] = 0;
    std::uint32_t wanted = 0;
    bool complete = true;
    for (int start = lane_index(); start - lane_index() < count; start += 2 * kWarp) {
      const int token_of[2] = {start / top_k(), (start + kWarp) / top_k()};
      Packet found[2] = {};
      const auto place = [&](int i) {
        return plan_.packets.slots(steps_.mailboxes().own(), source, token_of[i]) +
               (start + i * kWarp - token_of[i] * top_k());
      };
      const PacketPlaces from{place(0), static_cast<int>(place(1) - place(0)),
                              PacketPlaces::below(start, count)};
      complete &= packet_call_.receive(found, from, source);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto payload = same_bits<SlotPayload>(found[i].payload);
        const bool real = from.has(i);
        const int group = real ? at_.layout.partition.group(payload.expert, at_.rank) : -1;
        const int index = count_in_order(counts, group);
        if (real)
          slots(source, 0)[start + i * kWarp] = {static_cast<std::int16_t>(group),
                                                 static_cast<std::int16_t>(index), payload.weight};
        if (group >= 0) wanted |= 1U << token_of[i];
      }
    }
    wanted = __reduce_or_sync(kAllLanes, wanted);
    if (lane_index() == 0) {
      unpacked().tokens()[source] = tokens;
      *unpacked().wanted(source) = wanted;
    }
    return complete;
  }

  // A token's index in the order of plan_recv_tokens, which starts at the source after this rank.
  __device__ int index_of(const Piece& piece) const {
    const auto turn = [&](int source) { return source > at_.rank ? source : source + at_.shape().ranks; };
    return over_sources<false>([&](int source) {
      const std::uint32_t earlier = source == piece.source ? (1U << piece.token) - 1 : ~0U;
      return turn(source) <= turn(piece.source) ? count_bits(*unpacked().wanted(source) & earlier) : 0;
    });
  }

  __device__ void record_totals() const {
    const int received =
        over_sources<false>([&](int source) { return count_bits(*unpacked().wanted(source)); });
    call_.route.header().recv_tokens = received;
    call_.route.header().remote_tokens = received - count_bits(*unpacked().wanted(at_.rank));
  }

  __device__ void receive(const Piece& piece, Packet (&data)[PacketPlan::kPackets], Packet (&scales)[1],
                          BlockPlan& groups) const {
    // So that late scales are read again with the data, and not after it.
    if (scales[0].tag != steps_.mailboxes().tag()) PacketCall::peek(scales, piece.scales);
    packet_call_.receive(data, piece.data, piece.source);
    packet_call_.receive(scales, piece.scales, piece.source);
    __syncwarp();
    const NumberedSlot* own = slots(piece.source, piece.token);
    // The token's other pieces write the same rows to the route.
    const LaneRows rows = find_rows(
        call_, {piece.source, piece.token, 0}, piece.index == 0 ? index_of(piece) : kNotRecorded,
        [&](int slot) { return RecvSlot{own[slot].group, {own[slot].index, own[slot].weight}}; },
        [&] { return groups.first_rows(piece.source); });
    for_each_row(rows, [&](int row) {
      auto* to = reinterpret_cast<std::uint64_t*>(call_.rows.of[kData].row(row).data) + piece.first_data;
#pragma unroll
      for (int i = 0; i < PacketPlan::kPackets; ++i) {
        if (piece.data.has(i)) to[i * kWarp] = data[i].payload;
      }
      if (piece.scales.has(0)) store_scales(row, piece.first_scale * kPayloadBytes, scales[0].payload);
    });
  }

  // The payload that lies `offset` bytes past a token's data. Padding follows each plane.
  __device__ void store_scales(int row, int offset, std::uint64_t payload) const {
    const int outer = round_up(call_.shape.bytes(kScales), 16);
    const int plane = offset < outer ? kScales : kOuter;
    const bool bytes = size_of(call_.shape.dtype[plane]) == 1;
    const int first = (offset < outer ? offset : offset - outer) >> (bytes ? 0 : 2);
    const int end = min(first + (bytes ? kPayloadBytes : kPayloadBytes / 4), call_.shape.count[plane]);
    const Row to = call_.rows.of[plane].row(row);
#pragma unroll 1
    for (int entry = first; entry < end; ++entry, payload >>= bytes ? 8 : 32)
      store_entry(to, entry, bytes ? 1 : 4, static_cast<std::uint32_t>(payload));
  }

  const DispatchCall& call_;
  const Endpoint& at_;
  const PacketPlan& plan_;
  FusedCall& steps_;
  PacketCall packet_call_;
};

}  // namespace tokenyard::gpu
