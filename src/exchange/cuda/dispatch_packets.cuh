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
    Packet data[PacketPlan::kPackets];
    PacketCall::peek(data, !plans && item < pieces ? data_places(piece_at(item, tokens))
                                                   : PacketPlaces{nullptr, kWarp, 0});
    packet_call_.finish_sending();
    bool complete = true;
    for (int source = warp_index(); source < at_.shape().ranks; source += kFusedPlanWarps + kFusedCopyWarps)
      complete = number_slots(source) && complete;
    if (!steps_.go_on_if(complete)) return false;

    BlockPlan groups(call_, shared_memory(), route_words, kFusedCopyWarps);
    if (plans) {
      groups.make([found = unpacked()](int /*source*/) { return found; }, steps_.user_number());
      return true;
    }
    for (; item < pieces; item += share.stride) {
      const Piece piece = piece_at(item, tokens);
      if ((*unpacked().wanted(piece.source) >> piece.token & 1U) != 0) receive(piece, data, groups);
#pragma unroll
      for (Packet& packet : data) packet.tag = 0;
    }
    groups.await();
    // This warp is the least likely to have had a piece.
    if (is_header_warp() && blockIdx.x == gridDim.x - 1) finish_route(expert_map);
    return true;
  }

 private:
  struct Piece {
    int source, token, index;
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

  // As if every source had that many `tokens`, and all were wanted.
  __device__ Piece piece_at(int item, int tokens) const {
    const int line = item / at_.shape().ranks, index = line / tokens;
    return {item - line * at_.shape().ranks, line - index * tokens, index};
  }
  __device__ Packet* packets_of(const Piece& piece) const {
    return plan_.packets.row(steps_.mailboxes().own(), piece.source, piece.token);
  }

  __device__ static int first_packet(const Piece& piece) {
    return piece.index * PacketPlan::kPackets * kWarp + lane_index();
  }

  // This lane's. A piece of scales has none.
  __device__ PacketPlaces data_places(const Piece& piece) const {
    const int first = first_packet(piece);
    return {packets_of(piece) + first, kWarp,
            PacketPlaces::below(first, call_.shape.bytes(kData) / kPayloadBytes)};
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

  __device__ void finish_route(const ExpertMap& expert_map) const {
    const int received =
        over_sources<false>([&](int source) { return count_bits(*unpacked().wanted(source)); });
    call_.route.header().recv_tokens = received;
    call_.route.header().remote_tokens = received - count_bits(*unpacked().wanted(at_.rank));
    plan_expected_sums(call_, expert_map, lane_index(), kWarp);
  }

  __device__ void receive(const Piece& piece, Packet (&data)[PacketPlan::kPackets], BlockPlan& groups) const {
    const PacketPlaces places = data_places(piece);
    packet_call_.receive(data, places, piece.source);
    __syncwarp();
    const NumberedSlot* own = slots(piece.source, piece.token);
    // The token's other pieces write the same rows to the route.
    const LaneRows rows = find_rows(
        call_, {piece.source, piece.token, 0}, piece.index == 0 ? index_of(piece) : kNotRecorded,
        [&](int slot) { return RecvSlot{own[slot].group, {own[slot].index, own[slot].weight}}; },
        [&] { return groups.first_rows(piece.source); });
    if (piece.index == plan_.data_pieces) return receive_scales(piece, rows);
    for_each_row(rows, [&](int row) {
      auto* to = reinterpret_cast<std::uint64_t*>(call_.rows.of[kData].row(row).data) + first_packet(piece);
#pragma unroll
      for (int i = 0; i < PacketPlan::kPackets; ++i) {
        if (places.has(i)) to[i * kWarp] = data[i].payload;
      }
    });
  }

  // A lane takes an entry, so several may read one packet.
  __device__ void receive_scales(const Piece& piece, const LaneRows& rows) const {
#pragma unroll 1
    for (int plane = kScales; plane < kPlanes && call_.shape.count[plane] > 0; ++plane) {
      const int size = size_of(call_.shape.dtype[plane]), count = call_.shape.count[plane];
#pragma unroll 1
      for (int start = lane_index(); start - lane_index() < count; start += 2 * kWarp) {
        const int byte = outbox_offset(call_.shape, plane) + start * size;
        const PacketPlaces from{packets_of(piece) + byte / kPayloadBytes, kWarp * size / kPayloadBytes,
                                PacketPlaces::below(start, count)};
        Packet found[2] = {};
        packet_call_.receive(found, from, piece.source);
        __syncwarp();
        for_each_row(rows, [&](int row) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const auto bits = static_cast<std::uint32_t>(found[i].payload >> (byte % kPayloadBytes * 8));
            if (from.has(i)) store_entry(call_.rows.of[plane].row(row), start + i * kWarp, size, bits);
          }
        });
      }
    }
  }

  const DispatchCall& call_;
  const Endpoint& at_;
  const PacketPlan& plan_;
  FusedCall& steps_;
  PacketCall packet_call_;
};

}  // namespace tokenyard::gpu
