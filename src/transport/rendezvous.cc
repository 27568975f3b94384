// How the ranks of a Bootstrap find each other, and learn whether they have come for the same thing.
#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "core/detached.h"
#include "transport/bootstrap.h"

namespace tokenyard {
namespace {

using Kind = Purpose::Kind;

std::string latest_key(int rank) { return text("tokenyard/setups/", rank); }

bool has(const std::vector<int>& ranks, int rank) { return std::ranges::find(ranks, rank) != ranks.end(); }

// Many stores' own get() waits for its key, which would put an end to every deadline.
void require_prompt_store(const std::shared_ptr<Store>& store, double timeout, const Interrupt& interrupt) {
  const double seconds = std::max(timeout, 1.0) + 1;  // A store that has a deadline says more.
  auto answer = run_within(seconds, interrupt, [store] { return store->get("tokenyard/never"); });
  if (answer.valid()) return void(answer.get());
  throw std::runtime_error(
      text("The store took over ", seconds,
           " s to get a key that nobody has set. It is out of reach, or it waits for keys "
           "where it should say that there is none."));
}

}  // namespace

// What a rank has posted for a rendezvous.
struct Bootstrap::Arrival {
  Arrival(int rank, const std::optional<std::string>& posted) : peer(rank) {
    if (!posted) return;
    kind = posted->front();
    if (refuses()) return;
    ranks = read_ranks(posted->substr(1));
    if (const auto end = posted->find('\n'); end != std::string::npos) call = posted->substr(end + 1);
  }

  bool refuses() const { return kind == kBadValue || kind == kBadType || kind == kFailed; }
  bool recovers() const { return Kind{kind} == Kind::kRecovering || Kind{kind} == Kind::kRejoining; }

  int peer;
  char kind = kLeft;
  std::vector<int> ranks;  // Those that it excludes, or that it gave up on.
  std::string call;        // Its Purpose::call. Empty unless it is at this rendezvous.
};

// What one reading of all the peers' posts has found.
struct Bootstrap::Arrivals {
  std::vector<int> missing;
  std::vector<int> too_early;      // Those of them that have come, and given up.
  std::vector<int> given_up_on;    // By a peer that was waiting together with this rank.
  std::optional<Arrival> differs;  // A peer that has come for something else.
  int furthest = 0;                // The latest rendezvous of any that is missing.
};

int Bootstrap::latest_rendezvous(int rank) const {
  return std::stoi(group_.store->get(latest_key(rank)).value_or("0"));
}

void Bootstrap::post_arrival() const {
  post(static_cast<char>(purpose_.kind), text(write_ranks(excluded()), "\n", purpose_.call));
}

void Bootstrap::go_to(int number) {
  if (number_ != 0) post(kLeft, {});
  number_ = number;
  group_.store->set(latest_key(rank()), text(number_));
  post_arrival();
}

// If `thorough`, it also reads whether a peer has gone on to a later rendezvous.
Bootstrap::Arrivals Bootstrap::read_arrivals(bool thorough) {
  std::vector<Arrival> arrivals;
  std::vector<int> latest(size());
  for (const int peer : present_) {
    if (peer == rank()) continue;
    // First, since the peer may come here and go further between the two reads.
    if (thorough) latest[peer] = latest_rendezvous(peer);
    arrivals.emplace_back(peer, group_.store->get(key(0, peer)));
  }
  const std::size_t before = present_.size();
  for (const Arrival& one : arrivals) {
    if (after_failure() && one.call == purpose_.call && is_present(one.peer)) drop(one.ranks);
  }
  if (present_.size() != before) post_arrival();

  Arrivals found;
  for (const Arrival& one : arrivals) {
    if (!is_present(one.peer)) continue;
    const bool for_this_rank = !has(one.ranks, rank());
    if (one.call == purpose_.call && for_this_rank) continue;
    // A peer in another call will throw, and may then come to recover.
    if (!one.call.empty() && for_this_rank && purpose_.kind != Kind::kRecovering) {
      if (!found.differs || one.recovers()) found.differs = one;
      continue;
    }
    found.missing.push_back(one.peer);
    found.furthest = std::max(found.furthest, latest[one.peer]);
    if (one.kind != kTimedOut) continue;
    found.too_early.push_back(one.peer);
    if (for_this_rank && purpose_.kind != Kind::kRecovering) found.given_up_on = one.ranks;
  }
  return found;
}

// Returns what it found last: that nobody is missing, or that it is no use waiting.
Bootstrap::Arrivals Bootstrap::await_arrivals(const Interrupt& meanwhile) {
  const Interrupt interrupt = [&] {
    if (interrupt_) interrupt_();
    if (meanwhile) meanwhile();
    require_not_excluded();
  };
  std::vector<int> too_early;
  for (Waiter waiter(interrupt);; waiter.pause()) {
    const bool late = waiter.seconds() > patience();
    Arrivals found = read_arrivals(late || waiter.seconds() > kQuietSeconds);
    for (const int peer : found.too_early) {
      if (!has(too_early, peer)) too_early.push_back(peer);
    }
    found.too_early = too_early;
    if (found.missing.empty() || !found.given_up_on.empty()) return found;
    if (found.differs && found.differs->recovers()) return found;
    if (found.furthest > number_) {
      go_to(found.furthest);
    } else if (late) {
      require_not_excluded();
      return found;
    }
  }
}

void Bootstrap::throw_unless_met(const Arrivals& found) const {
  if (found.differs) {
    // Otherwise the arrival stays, for the ranks that have yet to read it.
    if (!found.missing.empty() || found.differs->recovers()) leave(kLeft, {});
    throw MismatchError(text("rank ", rank(), " is in ", purpose_.call, ", but rank ", found.differs->peer,
                             " is in ", found.differs->call,
                             ". Every rank must make the same calls in the same order."));
  }
  if (found.missing.empty()) return;
  std::vector<int> blamed = found.given_up_on.empty() ? found.missing : found.given_up_on;
  leave(kTimedOut, write_ranks(blamed));
  for (const int peer : found.missing) {
    const auto posted = group_.store->get(key(0, peer));
    if (posted && Arrival(peer, posted).refuses()) throw_if_failed(peer, *posted);
  }
  std::erase_if(blamed, [&](int peer) { return has(found.too_early, peer); });
  throw peer_timeout(rank(), timeout_, blamed.empty() ? std::vector{rank()} : blamed, purpose_.call);
}

bool Bootstrap::is_awaited() const {
  if (present_.size() == 1) return false;
  const int last = latest_rendezvous(rank());
  return std::ranges::any_of(present_, [&](int peer) {
    const int number = latest_rendezvous(peer);
    return number > last && Arrival(peer, group_.store->get(key(number, 0, peer))).call == purpose_.call;
  });
}

void Bootstrap::rendezvous(const Interrupt& meanwhile) {
  if (size() == 1) return;
  if (purpose_.call == kMakingAnExchange.call) require_prompt_store(group_.store, timeout_, interrupt_);
  require_not_excluded();
  go_to(latest_rendezvous(rank()) + 1);
  Arrivals found;
  try {
    found = await_arrivals(meanwhile);
  } catch (...) {
    leave(kLeft, {});
    throw;
  }
  if (purpose_.kind != Kind::kRecovering) return throw_unless_met(found);
  drop(found.missing);
  post_arrival();
  // A rank may have come just as another gave up on it.
  ++step_;
  post(kExcluding, write_ranks(excluded()));
  collect({});
}

}  // namespace tokenyard
