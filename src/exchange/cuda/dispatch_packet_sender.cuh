// How a dispatch by packets is shared among the blocks, and its sending half. A block puts its tokens in
// shared memory, quantised if asked, and pushes them from there.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "exchange/cuda/dispatch_block.cuh"
#include "exchange/cuda/packet_call.cuh"
#include "formats/cuda/row_quantizer.cuh"

namespace tokenyard::gpu {

struct alignas(8) NumberedSlot {
  std::int16_t group;
  std::int16_t index;  // Among its source's slots in that group.
  float weight;
};

struct PacketPlan {
  static constexpr int kPackets = 8;  // That a lane of a receiver reads at a time.

  TokenPackets packets;
  bool tried = false;
  int run_tokens = 0;    // A block sends this many tokens,
  int parts = 0;         // or this many blocks each send a part of one,
  int part_packets = 0;  // of this size.
  int data_packets = 0;  // Of a token. The rest have its scales.
  int pieces = 0;        // Of a token, in receiving. Each has kPackets of data for a lane, and one of scales.

  // Offsets in shared memory. Sending has the tokens and then their experts. Receiving has a BlockPlan first.
  int experts = 0, slots = 0, metadata = 0;
  int shared_bytes = 0;

  // Lowers `blocks` if the call is to try packets.
  PacketPlan(const DispatchCall& call, int& blocks, int most_shared_bytes) : packets(call) {
    if (!packets.takes(call)) return;
    const Shape& shape = call.at.shape();
    const int used = blocks_for_packets(blocks, std::max(call.capacity, call.tokens), call.wire_bytes);
    run_tokens = std::max(ceil_div(call.tokens, used), 1);
    parts = std::max(used / std::max(call.tokens, 1), 1);
    part_packets = round_up(ceil_div(packets.row_packets(), parts), kWarp);
    data_packets = call.shape.bytes(kData) / kPayloadBytes;
    pieces = std::max(ceil_div(data_packets, kPackets * kWarp),
                      ceil_div(packets.row_packets() - data_packets, kWarp));
    experts = run_tokens * packets.row_packets() * kPayloadBytes;
    slots = round_up(BlockPlan::shared_bytes(call), 8);
    metadata = slots + shape.ranks * packets.most_tokens() * shape.top_k * int{sizeof(NumberedSlot)};
    const int received = metadata + shape.ranks * (call.at.groups() + 2) * 4;
    const int needed = std::max(experts + run_tokens * shape.top_k * 2, received);
    if (needed > most_shared_bytes) return;
    tried = true;
    shared_bytes = needed;
    blocks = used;
  }

  template <class T>
  __device__ static T* shared(int offset) {
    return reinterpret_cast<T*>(shared_memory() + offset);
  }
};

// All warps but the header warp use it together.
class TokenSender {
 public:
  __device__ TokenSender(const DispatchCall& call, const PacketPlan& plan, const Mailboxes& mailboxes)
      : call_(call), at_(call.at), plan_(plan), mailboxes_(mailboxes) {}

  __device__ void send(const ExpertMap& expert_map) const {
    const int run = static_cast<int>(blockIdx.x) / plan_.parts;
    const int part = static_cast<int>(blockIdx.x) - run * plan_.parts;
    const int first = run * plan_.run_tokens, count = min(plan_.run_tokens, call_.tokens - first);
    if (count <= 0) return;
    const int row_bytes = plan_.packets.row_packets() * kPayloadBytes;
    WarpShare share(0, 0);
    share.first = warp_index();
    share.stride = kSendWarps - 1;
    if (warp_index() == kSendWarps - 1) return read_slots(expert_map, first, count, part == 0);
    if (call_.quantize.format != Format::kPlain) {
      const QuantizeJob job = quantizing_into(call_, shared_memory(), row_bytes);
      RowQuantizer(job, 0, first * job.x.row_step).quantize_rows(count, share);
    } else {
      copy_tokens(call_, first, count, shared_memory(), row_bytes, share);
    }
    sync_threads(kStagedBarrier, kSendWarps * kWarp);
    for (int slot = warp_index(); slot < count * top_k(); slot += share.stride) push_row(first, slot, part);
    // From the last warp backwards, since with few slots those have no row to push.
    for (int token = share.stride - 1 - warp_index(); token < count && part == 0; token += share.stride)
      plan_expected_sums(first, token);
  }

 private:
  // The last of these has the slots.
  static constexpr int kSendWarps = kFusedPlanWarps + kFusedCopyWarps - 1;
  static constexpr int kStagedBarrier = 3;

  __device__ int top_k() const { return at_.shape().top_k; }

  // Leaves the experts in shared memory. Only one of a token's blocks `pushes` its slots.
  __device__ void read_slots(const ExpertMap& expert_map, int first, int count, bool pushes) const {
    for (int start = 0; start < count * top_k(); start += kWarp) {
      const int index = start + lane_index(), token = first + index / top_k(), slot = index % top_k();
      const bool real = index < count * top_k();
      SlotPayload payload{};
      if (real) {
        payload.weight = weight_of(call_, token, slot);
        payload.expert = PacketPlan::shared<std::int16_t>(plan_.experts)[index] =
            read_expert(call_, expert_map, token, slot);
      }
      __syncwarp();
      if (start + kWarp >= count * top_k()) arrive_threads(kStagedBarrier, kSendWarps * kWarp);
      for (int peer = 0; real && pushes && peer < at_.shape().ranks; ++peer) {
        store_packet(plan_.packets.slots(mailboxes_.of(peer), at_.rank, token)[slot],
                     same_bits<std::uint64_t>(payload), mailboxes_.tag());
      }
    }
  }

  // Of the block's `token`, with a lane for each slot. One lane alone would take microseconds.
  __device__ void plan_expected_sums(int first, int token) const {
    const std::int16_t* experts = PacketPlan::shared<std::int16_t>(plan_.experts) + token * top_k();
    ExpectedSums own{0, -1, false};
#pragma unroll 1
    for (int slot = lane_index(); slot < top_k(); slot += kWarp)
      plan_slot(at_.layout, at_.rank, [&](int any) { return experts[any]; }, slot, own);
    const std::uint32_t low = __reduce_or_sync(kAllLanes, static_cast<std::uint32_t>(own.places));
    const std::uint32_t high = __reduce_or_sync(kAllLanes, static_cast<std::uint32_t>(own.places >> 32));
    const ExpectedSums all{std::uint64_t{high} << 32 | low,
                           static_cast<std::int8_t>(__reduce_max_sync(kAllLanes, int{own.own_place})),
                           __any_sync(kAllLanes, own.poisoned) && !call_.skips_bad_ids};
    if (lane_index() == 0) call_.route.expected_sums()[first + token] = all;
  }

  // To the rank of the block's slot `index`, unless an earlier slot of the token is there too.
  __device__ void push_row(int first, int index, int part) const {
    const auto owner_of = [&](int slot) {
      const int expert = PacketPlan::shared<std::int16_t>(plan_.experts)[slot];
      return expert < 0 ? -1 : at_.layout.partition.owner(expert);
    };
    const int token = index / top_k(), owner = owner_of(index);
    bool skips = owner < 0;
    for (int earlier = token * top_k() + lane_index(); earlier < index; earlier += kWarp)
      skips = skips || owner_of(earlier) == owner;
    if (__any_sync(kAllLanes, skips)) return;
    const int packets = plan_.packets.row_packets(), end = min((part + 1) * plan_.part_packets, packets);
    const std::uint64_t* from = PacketPlan::shared<std::uint64_t>(0) + token * packets;
    Packet* to = plan_.packets.row(mailboxes_.of(owner), at_.rank, first + token);
#pragma unroll 4
    for (int i = part * plan_.part_packets + lane_index(); i < end; i += kWarp)
      store_packet(to[i], from[i], mailboxes_.tag());
  }

  const DispatchCall& call_;
  const Endpoint& at_;
  const PacketPlan& plan_;
  const Mailboxes& mailboxes_;
};

}  // namespace tokenyard::gpu
