// A combine may be given its weights at the tokens' source, as DeepEP's low-latency one is. But a row is
// weighted on the rank that holds it. So during open, each rank publishes its weights in its window, and then
// waits for its peers to do so. Both back ends run this code.
//
// These calls have numbers of their own, and alternate between two tables of weights. A rank that has passed
// the wait of one such call knows that every peer has finished reading the table of the last.
#pragma once

#include <cstdint>

#include "exchange/protocol/sequencing.h"

namespace tokenyard {

// Whether to publish, to wait, or both. Publishing includes open.
enum class WeightPhase : std::uint8_t { kPublish, kAwait, kBoth };

TY_HD CallNumber next_weight_call(const Endpoint& at) { return at.own().control().weight_calls + 1; }

TY_HD float own_weight(const CombineCall& call, int index) {
  const int token = index / call.at.shape().top_k, slot = index % call.at.shape().top_k;
  const float weight = call.topk_weights.row(token).at<float>(slot);
  return call.topk_ids && call.topk_ids.integer(token, slot) < 0 ? 0.0F : weight;
}

TY_HD void publish_own_weights(const CombineCall& call, CallNumber number, int lane, int lanes) {
  const int slots = call.tokens * call.at.shape().top_k;
  for (std::int64_t index = lane; index < slots; index += std::int64_t{2} * lanes) {
    // Both reads are in flight together.
    const auto first = static_cast<int>(index), second = index + lanes < slots ? first + lanes : first;
    const float one = own_weight(call, first), other = own_weight(call, second);
    call.at.own().weights(number, 0)[first] = one;
    call.at.own().weights(number, 0)[second] = other;
  }
}

// Once every lane has published.
TY_HD void announce_weights(const Endpoint& at, CallNumber number, int lane, int lanes) {
  for (int peer = lane; peer < at.shape().ranks; peer += lanes)
    store_release(at.peer(peer).weight_flags()[at.rank], number);
}

// A condition for PeerWait: every peer has published its weights. A peer may be one call ahead.
struct AllWeightsPublished {
  const Endpoint& at;
  CallNumber number;

  TY_HD bool missing(int peer) const {
    return load_acquire(at.own().weight_flags()[peer]) - number > 1 && !at.gone(peer);
  }
};

// After open. This rank waits for its own flag too, so the threads that publish have read `weight_calls`
// before it changes.
template <class Threads>
TY_HD void await_weights(Threads& threads, const Endpoint& at, CallNumber number) {
  threads.sync();
  if (at.stopped() || !await_peers(threads, at, kInbox, own_signal(at), AllWeightsPublished{at, number}))
    return;
  if (threads.lane() == 0) at.own().control().weight_calls = number;
}

}  // namespace tokenyard
