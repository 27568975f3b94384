// A combine may be given its weights at the tokens' source, as DeepEP's low-latency one is. But a row is
// weighted on the rank that holds it. So during open, each rank publishes its weights, raises a flag, and
// waits for its peers' flags. Both back ends run this code.
//
// The weights of a rank's first tokens, which in decoding are all, go to every peer as packets. So they cross
// the link once, with no fence. Those of any further tokens stay in the source's window, for peers to read.
//
// These calls have numbers of their own, and alternate between two tables of weights. A rank that has passed
// the wait of one such call knows that every peer has finished reading the table of the last.
#pragma once

#include <cstdint>

#include "exchange/protocol/call.h"

namespace tokenyard {

// Whether to publish, to wait, or both. Publishing includes open.
enum class WeightPhase : std::uint8_t { kPublish, kAwait, kBoth };

TY_HD Tag next_weight_call(const Endpoint& at) { return at.own().control().weight_calls + 1; }

TY_HD float own_weight(const CombineCall& call, int index) {
  const int token = index / call.at.shape().top_k, slot = index % call.at.shape().top_k;
  const float weight = call.topk_weights.row(token).at<float>(slot);
  return call.topk_ids && call.topk_ids.integer(token, slot) < 0 ? 0.0F : weight;
}

// Two slots at a time, so that both reads are in flight together.
TY_HD void publish_own_weights(const CombineCall& call, Tag number, int lane, int lanes) {
  const Endpoint& at = call.at;
  const int slots = call.tokens * at.shape().top_k;
  for (std::int64_t pair = lane; pair * 2 < slots; pair += lanes) {
    const int first = static_cast<int>(pair) * 2, second = first + 1 < slots ? first + 1 : first;
    const float one = own_weight(call, first), other = own_weight(call, second);
    if (pair < at.layout.weight_packets) {
      const std::uint64_t both =
          std::uint64_t{same_bits<std::uint32_t>(other)} << 32 | same_bits<std::uint32_t>(one);
      for (int peer = 0; peer < at.shape().ranks; ++peer)
        store_packet(at.peer(peer).pushed_weights(number, at.rank)[pair], both, number);
    } else {
      at.own().weights(number, 0)[first] = one;
      at.own().weights(number, 0)[second] = other;
    }
  }
}

TY_HD bool pushes_all_weights(const CombineCall& call) {
  return ceil_div(call.tokens * call.at.shape().top_k, 2) <= call.at.layout.weight_packets;
}

// Once every lane has published. If all weights are pushed, it is enough that every lane is running.
TY_HD void announce_weights(const CombineCall& call, Tag number, int lane, int lanes) {
  for (int peer = lane; peer < call.at.shape().ranks; peer += lanes) {
    CallNumber& flag = call.at.peer(peer).weight_flags()[call.at.rank];
    const auto value = static_cast<CallNumber>(number);
    pushes_all_weights(call) ? store_unfenced(flag, value) : store_release(flag, value);
  }
}

// A condition for PeerWait: every peer has published its weights. A peer may be one call ahead.
struct AllWeightsPublished {
  const Endpoint& at;
  Tag number;

  TY_HD bool missing(int peer) const {
    return load_acquire(at.own().weight_flags()[peer]) - static_cast<CallNumber>(number) > 1 &&
           !at.gone(peer);
  }
};

// After open. This rank waits for its own flag too, so the threads that publish have read `weight_calls`
// before it changes.
template <class Threads>
TY_HD void await_weights(Threads& threads, const Endpoint& at, Tag number) {
  threads.sync();
  if (at.stopped() || !await_peers(threads, at, kInbox, own_signal(at), AllWeightsPublished{at, number}))
    return;
  if (threads.lane() == 0) at.state->weight_call = at.own().control().weight_calls = number;
}

}  // namespace tokenyard
