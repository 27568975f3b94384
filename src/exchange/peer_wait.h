// A wait for peers that has a deadline, and knows whom to blame when it passes. The CPU and the GPU run this
// same code, with a team as in routing/plan.h that also has seconds(), the time since it was made, and
// pause().
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/call.h"

namespace tokenyard {

// Whether test(peer) holds for any peer.
template <class Team, class Test>
TY_HD bool any_peer(Team& team, const Endpoint& at, Test test) {
  bool found = false;
  for (int peer = team.lane(); peer < at.shape().ranks; peer += team.size()) found = found || test(peer);
  return team.any(found);
}

// A condition has met(team), and missing(peer), which is true of some peer for as long as it is not met.
template <class Team, class Condition>
class PeerWait {
 public:
  TY_HD PeerWait(Team& team, const Endpoint& at, const Condition& condition)
      : team_(team), at_(at), condition_(condition) {}

  // Returns false if it gave up. Control::blamed then lists the ranks at fault.
  TY_HD bool run() {
    const double window = at_.timeout < 1.0 ? at_.timeout / 2 : 0.5;  // In which to look for a pulse.
    double next_step = at_.timeout - window;
    bool sampled = false;
    while (!condition_.met(team_)) {
      team_.pause();
      if (!team_.any(team_.seconds() > kQuietSeconds)) continue;
      Control& control = at_.own().control();
      if (team_.lane() == 0) store_release(control.pulse, control.pulse + 1);
      if (any_peer(team_, at_, [this](int peer) { return gave_up(peer); })) {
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
  TY_HD bool missing(int peer) const { return condition_.missing(peer); }
  TY_HD std::uint32_t pulse(int peer) const { return load_acquire(at_.peer(peer).control().pulse); }

  // In this order: a peer may set its flag and stop afterwards. Across hosts this wait may follow a mirror's
  // for the same ranks, which has used up the time.
  TY_HD bool gave_up(int peer) const {
    return load_acquire(at_.peer(peer).control().stopped) != 0 && (at_.shape().relayed || missing(peer));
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
  const Condition& condition_;
};

}  // namespace tokenyard
