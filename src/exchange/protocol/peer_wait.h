// A wait for peers that has a deadline, knows whom to blame when that passes, and detects a peer that has
// made another call. The CPU and the GPU run this same code.
//
// A rank that has waited for a millisecond keeps a heartbeat: it counts up a word in its window. At its
// deadline it blames the missing peers that have no heartbeat, since the others are only waiting too.
//
// `Threads` is as in layout/plan.h. Here it also has seconds(), the time since it was made, lap(), the
// nanoseconds since the last lap, and pause().
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/protocol/endpoint.h"

namespace tokenyard {

inline constexpr double kQuietSeconds = 1e-3;  // Shorter waits read nothing but their own flags.

// The signature of a wait in a call by packets. Such a call takes no number, so a peer that has finished it
// may already be flagging another with the one that it would have had. Its headers are compared instead.
inline constexpr Signature kUnchecked = ~Signature{0};

// Whether test(peer) holds for any peer.
template <class Threads, class Test>
TY_HD bool any_peer(Threads& threads, const Endpoint& at, Test test) {
  bool found = false;
  for (int peer = threads.lane(); peer < at.shape().ranks; peer += threads.size())
    found = found || test(peer);
  return threads.any(found);
}

// Whether any peer is missing. Those that are have kept this rank waiting for another `lap`.
template <class Threads, class Condition>
TY_HD bool any_missing(Threads& threads, const Endpoint& at, const Condition& condition, std::int64_t lap) {
  bool found = false;
  TY_NO_UNROLL
  for (int peer = threads.lane(); peer < at.shape().ranks; peer += threads.size()) {
    if (!condition.missing(peer)) continue;
    found = true;
    if (lap != 0) at.count(kNanosecondsWaited, peer, lap);
  }
  return threads.any(found);
}

// A condition has missing(peer), which is true of some peer for as long as the condition does not hold. It
// holds once no peer is missing, unless it has a met(threads) of its own to say so.
template <class Threads, class Condition>
TY_HD bool is_met(Threads& threads, const Endpoint& at, const Condition& condition, std::int64_t lap) {
  if constexpr (requires { condition.met(threads); }) {
    if (condition.met(threads)) return true;
    any_missing(threads, at, condition, lap);
    return false;
  } else {
    return !any_missing(threads, at, condition, lap);
  }
}

template <class Threads, class Condition>
class PeerWait {
 public:
  // `own` is what this rank sends in the call that waits.
  TY_HD PeerWait(Threads& threads, const Endpoint& at, Box box, Signal own, const Condition& condition)
      : threads_(threads), at_(at), box_(box), own_(own), condition_(condition) {}

  // Returns false if it gave up. Control::fault then says why.
  TY_HD bool run() {
    const double window = at_.timeout < 1.0 ? at_.timeout / 2 : 0.5;  // For which to watch the heartbeats.
    double next_step = at_.timeout - window;
    bool sampled = false;
    for (std::int64_t lap = 0; !is_met(threads_, at_, condition_, lap); lap = threads_.lap()) {
      threads_.pause();
      if (!threads_.any(threads_.seconds() > kQuietSeconds)) continue;
      Control& control = at_.own().shared_control();
      if (threads_.lane() == 0) store_release(control.heartbeat, control.heartbeat + 1);
      if (any_peer(threads_, at_, [this](int peer) { return gave_up(peer) || mismatch_with(peer); })) {
        if (threads_.any(threads_.lane() == 0 && adopt_faults())) return false;
      }
      if (threads_.any(threads_.lane() == 0 && obey_host())) return false;
      if (!threads_.any(threads_.seconds() > next_step)) continue;
      if (sampled) {
        if (threads_.any(threads_.lane() == 0 && assign_blame())) return false;
      } else {
        sample_heartbeats();
        sampled = true;
        next_step = threads_.seconds() + window;
      }
    }
    return true;
  }

 private:
  TY_HD int ranks() const { return at_.shape().ranks; }
  TY_HD bool missing(int peer) const { return condition_.missing(peer); }
  TY_HD std::uint32_t heartbeat(int peer) const {
    return load_acquire(at_.peer(peer).shared_control().heartbeat);
  }

  // `stopped` is read before the flag, since a peer may set its flag and stop afterwards. Across hosts any
  // peer that has stopped counts: this wait may follow a relay window's wait for the same ranks, which has
  // used up the time.
  TY_HD bool gave_up(int peer) const {
    return load_acquire(at_.peer(peer).shared_control().stopped) != 0 &&
           (at_.shape().relayed || missing(peer));
  }

  // How many more calls of one kind the peer has started than this rank.
  TY_HD int lead(int peer, Box box) const {
    return static_cast<int>(load_acquire(at_.peer(peer).shared_control().started[box]) -
                            load_acquire(at_.own().shared_control().started[box]));
  }

  TY_HD Mismatch mismatch_with(int peer) const {
    if (at_.gone(peer)) return {};
    const auto own = static_cast<std::int16_t>(at_.rank), other = static_cast<std::int16_t>(peer);
    const int buffers = signature_in(own_) == kUnchecked ? 0 : at_.shape().in_flight;
    for (int buffer = 0; buffer < buffers; ++buffer) {
      const Signal sent = load_acquire(at_.own(buffer).sent(box_)[peer]);
      if (call_in(sent) == call_in(own_) && sent != own_)
        return {Mismatch::About::kSignature, {own, other}, {signature_in(own_), signature_in(sent)}};
    }
    return order_mismatch(at_.rank, peer, [&](Box box) { return lead(peer, box); });
  }

  TY_HD void sample_heartbeats() {
    for (int peer = threads_.lane(); peer < ranks(); peer += threads_.size())
      at_.own().heartbeats_seen()[peer] = heartbeat(peer);
    threads_.sync();
  }

  TY_HD bool adopt_faults() const {
    Fault& fault = at_.own().control().fault;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (!fault.mismatch) fault.mismatch = mismatch_with(peer);
      if (gave_up(peer)) fault.add(at_.peer(peer).shared_control().fault);
    }
    return static_cast<bool>(fault);
  }

  TY_HD bool obey_host() const {
    if (load_acquire(at_.stop_request->made) == 0) return false;
    at_.own().control().fault.add(at_.stop_request->fault);
    return true;
  }

  // A peer with a heartbeat is itself waiting, so it is at fault only if no missing peer is silent.
  TY_HD bool assign_blame() const {
    RankSet& blamed = at_.own().control().fault.blamed;
    bool found = false;
    for (int round = 0; round < 2 && !found; ++round) {
      for (int peer = 0; peer < ranks(); ++peer) {
        if (!missing(peer) || (round == 0 && heartbeat(peer) != at_.own().heartbeats_seen()[peer])) continue;
        blamed.add(peer);
        found = true;
      }
    }
    return found;
  }

  Threads& threads_;
  const Endpoint& at_;
  Box box_;
  Signal own_;
  const Condition& condition_;
};

}  // namespace tokenyard
