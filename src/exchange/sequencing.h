// How ranks keep in step. The CPU and the GPU run this same code, with a team as in routing/plan.h that also
// has seconds(), the time since it was made, and pause().
//
// A call on a buffer goes:
//   open      wait until every peer has released the buffer's previous call
//   send      fill the buffer, and announce that it is sent
//   meet      wait until every peer has sent
//   receive   read the buffer, and announce that it is released
//
// Only open and meet ever wait. When dispatch and combine alternate, open finds its flags already set.
//
// Flags hold call numbers, which live in the window so that a graph's replays advance them. A peer is never
// more than one call ahead on a buffer, so flags are compared for equality and may wrap around.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/call.h"

namespace tokenyard {

// Numbers start just short of wrapping around, so that the wrap is exercised within seconds.
inline constexpr CallNumber kCallZero = 0xfffffff0U;

// One wait for a flag from every peer.
template <class Team>
class PeerWait {
 public:
  TY_HD PeerWait(Team& team, const Endpoint& at, CallNumber* flags, CallNumber expected)
      : team_(team), at_(at), flags_(flags), expected_(expected) {}

  // Returns false if it gave up. Control::blamed then lists the ranks at fault.
  TY_HD bool run() {
    const double window = at_.timeout < 1.0 ? at_.timeout / 2 : 0.5;  // In which to look for a pulse.
    double next_step = at_.timeout - window;
    bool sampled = false;
    while (any_peer([this](int peer) { return missing(peer); })) {
      team_.pause();
      if (!team_.any(team_.seconds() > kQuietSeconds)) continue;
      Control& control = at_.own().control();
      if (team_.lane() == 0) store_release(control.pulse, control.pulse + 1);
      if (any_peer([this](int peer) { return gave_up(peer); })) {
        if (team_.lane() == 0) adopt_blame();
        return false;
      }
      if (!team_.any(team_.seconds() > next_step)) continue;
      if (sampled) {
        if (team_.any(team_.lane() == 0 && assign_blame())) return false;
      } else {
        sample_pulses();
        sampled = true;
        next_step = team_.seconds() + window;
      }
    }
    return true;
  }

 private:
  static constexpr double kQuietSeconds = 1e-3;  // Shorter waits read nothing but their own flags.

  TY_HD int ranks() const { return at_.shape().ranks; }
  TY_HD bool missing(int peer) const { return load_acquire(flags_[peer]) != expected_; }
  TY_HD std::uint32_t pulse(int peer) const { return load_acquire(at_.peer(peer).control().pulse); }

  // In this order: a peer may set its flag and stop afterwards.
  TY_HD bool gave_up(int peer) const {
    return load_acquire(at_.peer(peer).control().stopped) != 0 && missing(peer);
  }

  template <class Test>
  TY_HD bool any_peer(Test test) {
    bool found = false;
    for (int peer = team_.lane(); peer < ranks(); peer += team_.size()) found = found || test(peer);
    return team_.any(found);
  }

  TY_HD void sample_pulses() {
    for (int peer = team_.lane(); peer < ranks(); peer += team_.size())
      at_.own().pulses_seen()[peer] = pulse(peer);
    team_.sync();
  }

  TY_HD void adopt_blame() const {
    RankSet& blamed = at_.own().control().blamed;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (gave_up(peer)) blamed.add(at_.peer(peer).control().blamed);
    }
  }

  // A peer with a pulse is itself waiting, so it is at fault only if no missing peer is silent.
  TY_HD bool assign_blame() const {
    RankSet& blamed = at_.own().control().blamed;
    bool found = false;
    for (int pass = 0; pass < 2 && !found; ++pass) {
      for (int peer = 0; peer < ranks(); ++peer) {
        if (!missing(peer) || (pass == 0 && pulse(peer) != at_.own().pulses_seen()[peer])) continue;
        blamed.add(peer);
        found = true;
      }
    }
    return found;
  }

  Team& team_;
  const Endpoint& at_;
  CallNumber* flags_;
  CallNumber expected_;
};

// Waits for every peer's flag. Failing that, stops the exchange and tells the peers and the host why.
template <class Team>
TY_HD bool await_peers(Team& team, const Endpoint& at, Buffer buffer, CallNumber* flags,
                       CallNumber expected) {
  if (PeerWait<Team>(team, at, flags, expected).run()) return true;
  if (team.lane() == 0) {
    Control& control = at.own().control();
    at.report->buffer = buffer;
    at.report->call = control.calls[buffer] - kCallZero;
    at.report->blamed = control.blamed;
    store_release(control.stopped, 1U);
    store_release(at.report->stopped, 1U);
  }
  return false;
}

template <class Team>
TY_HD void open_buffer(Team& team, const Endpoint& at, Buffer buffer) {
  if (at.stopped()) return;
  CallNumber& calls = at.own().control().calls[buffer];
  const CallNumber previous = calls;
  team.sync();
  if (team.lane() == 0) calls = previous + 1;
  await_peers(team, at, buffer, at.own().released(buffer), previous);
}

// Returns whether every peer's data has arrived.
template <class Team>
TY_HD bool meet_peers(Team& team, const Endpoint& at, Buffer buffer) {
  if (at.alone()) return true;
  return !at.stopped() &&
         await_peers(team, at, buffer, at.own().sent(buffer), at.own().control().calls[buffer]);
}

enum class News : std::uint8_t { kSent, kReleased };

// Every read and write of the step must have completed.
TY_HD void announce(const Endpoint& at, Buffer buffer, News news, int lane, int lanes) {
  if (at.alone() || at.stopped()) return;
  const CallNumber call = at.own().control().calls[buffer];
  for (int peer = lane; peer < at.shape().ranks; peer += lanes) {
    const WindowView window = at.peer(peer);
    store_release((news == News::kSent ? window.sent(buffer) : window.released(buffer))[at.rank], call);
  }
}

}  // namespace tokenyard
