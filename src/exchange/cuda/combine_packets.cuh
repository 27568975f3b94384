// A fused combine that goes by packets. A lane sums the four values of a packet, in the order and with the
// rounding of RowSummer, so the bits do not depend on how a call went.
#pragma once

#include <cstdint>

#include "exchange/cuda/combine.cuh"
#include "exchange/cuda/packet_call.cuh"

namespace tokenyard::gpu {

// The values of one packet.
template <DType kType>
struct Vec4 {
  float values[4] = {};

  __device__ void add(std::uint64_t payload, float weight = 1.0F) {
    const float2 low = unpack<kType>(static_cast<std::uint32_t>(payload));
    const float2 high = unpack<kType>(static_cast<std::uint32_t>(payload >> 32));
    const float terms[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = fmaf(weight, terms[i], values[i]);
  }

  __device__ std::uint64_t payload() const {
    return std::uint64_t{pack<kType>(values[2], values[3])} << 32 | pack<kType>(values[0], values[1]);
  }
};

template <DType kType, bool kExtras>
class PacketCombine {
 public:
  __device__ PacketCombine(const CombineCall& call, const SumPackets& packets, FusedCall& steps,
                           bool sends_headers)
      : call_(call), packets_(packets), steps_(steps), packet_call_(steps, sends_headers) {}

  // Returns false if the call must take its four steps. Any source weights have been published.
  __device__ __forceinline__ bool run() const {
    if (!steps_.mailboxes().usable() || !packets_.takes_route(call_)) return false;
    // Only a header tells that a peer's weights are on their way.
    const bool waits = kExtras && call_.source_weights;
    if (waits && !packet_call_.all_agree(call_.tokens)) return false;
    if (!is_header_warp()) send();
    if (waits) {
      __syncthreads();
    } else if (!packet_call_.all_agree(call_.tokens)) {
      return false;
    }
    if (packet_call_.finish_sending() && waits)
      call_.at.own().control().weight_calls = call_.at.state->weight_call;
    const WarpShare share(warp_index(), warps());
    const int pieces = ceil_div(packets_.row_packets(), kWarp);
    for (int item = static_cast<int>(share.first); item < call_.tokens * pieces; item += share.stride)
      receive(item / pieces, item % pieces * kWarp + lane_index());
    return true;
  }

 private:
  using Sum = Vec4<kType>;
  static constexpr int kSentPackets = 8;  // By a lane at a time.
  static constexpr int kPlacesInFlight = 8;

  __device__ static int warps() { return static_cast<int>(blockDim.x) / kWarp; }

  __device__ std::uint64_t load(Row row, int packet) const {
    return packet < packets_.row_packets() ? reinterpret_cast<const std::uint64_t*>(row.data)[packet] : 0;
  }

  // Adds a token's rows in those slots that `takes`, in order. This lane has packets `first`, `first` + 32,
  // ...
  template <int kCount, class Takes>
  __device__ void add_results(Sum (&sums)[kCount], int source, int token, int first, Takes takes) const {
    for (int slot = lane_index(); slot - lane_index() < call_.at.shape().top_k; slot += kWarp) {
      const int row = takes(slot) ? row_of_slot(call_, source, token, slot) : kElsewhere;
      float weight = 0;
      if (row >= 0)
        weight = (kExtras ? call_.result_term(row, source, token, slot) : call_.result_term(row)).weight;
      for (unsigned lanes = __ballot_sync(kAllLanes, row >= 0); lanes != 0; lanes &= lanes - 1) {
        const Row from = call_.y.row(__shfl_sync(kAllLanes, row, lowest_bit(lanes)));
        std::uint64_t terms[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) terms[i] = load(from, first + i * kWarp);
        const float its_weight = __shfl_sync(kAllLanes, weight, lowest_bit(lanes));
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i].add(terms[i], its_weight);
      }
    }
  }

  __device__ void send() const {
    const WarpShare share(warp_index(), warps() - 1);
    const Shape& shape = call_.at.shape();
    const int pieces = ceil_div(packets_.row_packets(), kSentPackets * kWarp);
    const int items = call_.route.header().recv_tokens * pieces;
    for (int item = static_cast<int>(share.first); item < items; item += share.stride) {
      const RecvToken recv = call_.route.recv_tokens()[item / pieces];
      if (!packets_.sends(call_, recv)) continue;
      // With `invariant`, each slot has a sum of its own.
      for (int only = 0; only < (shape.invariant ? shape.top_k : 1); ++only) {
        if (shape.invariant && call_.route.rows(recv.source, recv.token)[only] == kElsewhere) continue;
        const int first = item % pieces * kSentPackets * kWarp + lane_index();
        if (first == 0) call_.at.count(kBytesWritten, recv.source, call_.wire_bytes);
        Sum sums[kSentPackets];
        add_results(sums, recv.source, recv.token, first,
                    [&](int slot) { return !shape.invariant || slot == only; });
        Packet* to =
            packets_.row(steps_.mailboxes().of(recv.source), recv.token, shape.invariant ? only : recv.place);
#pragma unroll
        for (int i = 0; i < kSentPackets; ++i) {
          const int packet = first + i * kWarp;
          if (packet < packets_.row_packets())
            store_packet(to[packet], sums[i].payload(), steps_.mailboxes().tag());
        }
      }
    }
  }

  __device__ void receive(int token, int packet) const {
    const ExpectedSums expected = call_.route.expected_sums()[token];
    Sum own[1];
    if (expected.own_place >= 0)
      add_results(own, call_.at.rank, token, packet, [](int /*slot*/) { return true; });
    if (packet < packets_.row_packets()) {
      Sum sum = rounded(own[0]);
      add_biases(sum, token, packet);
      add_received(sum, token, packet, expected.places);
      if (expected.poisoned) sum.add(kLostPayload);
      reinterpret_cast<std::uint64_t*>(call_.out.row(token).data)[packet] = sum.payload();
    }
    __syncwarp();
  }

  // Adding to it changes no bit, not even a zero's sign.
  __device__ static Sum nothing() { return {{-0.0F, -0.0F, -0.0F, -0.0F}}; }

  // As if it had travelled.
  __device__ static Sum rounded(const Sum& exact) {
    Sum sum = nothing();
    sum.add(exact.payload());
    return sum;
  }

  // They are added to each other first.
  __device__ void add_biases(Sum& sum, int token, int packet) const {
    if (!kExtras || call_.biases == 0) return;
    Sum both = nothing();
    for (int bias = 0; bias < call_.biases; ++bias) both.add(load(call_.bias[bias].row(token), packet));
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.values[i] += both.values[i];
  }

  __device__ void add_received(Sum& sum, int token, int packet, std::uint64_t places) const {
    for (int first = 0; places != 0; first += kPlacesInFlight, places >>= kPlacesInFlight) {
      Packet found[kPlacesInFlight] = {};
      const PacketPlaces from{packets_.row(steps_.mailboxes().own(), token, first) + packet,
                              packets_.place_step(), static_cast<unsigned>(places)};
      packet_call_.receive(found, from, kAnySender);
#pragma unroll
      for (int i = 0; i < kPlacesInFlight; ++i) {
        if (from.has(i)) sum.add(found[i].payload);
      }
    }
  }

  const CombineCall& call_;
  const SumPackets& packets_;
  FusedCall& steps_;
  PacketCall packet_call_;
};

}  // namespace tokenyard::gpu
