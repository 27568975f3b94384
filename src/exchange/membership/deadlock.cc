#include "exchange/membership/deadlock.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>

#include "exchange/protocol/mismatch.h"

namespace tokenyard {
namespace {

// Peers need no longer than this to get through the calls that this rank has finished.
constexpr double kSecondsBehind = 0.5;

double seconds_since(Waiter::Clock::time_point start) {
  return std::chrono::duration<double>(Waiter::Clock::now() - start).count();
}

// Whether a rank of this host has started more calls than `own`.
bool any_peer_ahead(const CallsStarted& own, const Connection& connection, const Context& context) {
  for (int peer = 0; peer < connection.at.shape().ranks; ++peer) {
    if (!connection.windows.by_rank[peer]) continue;
    const CallsStarted theirs = calls_started_by(peer, connection, context);
    if (static_cast<int>(theirs[kOutbox] - own[kOutbox] + theirs[kInbox] - own[kInbox]) > 0) return true;
  }
  return false;
}

// The last look at one exchange.
struct Sample {
  Waiter::Clock::time_point taken;
  std::optional<CallsStarted> behind_at;  // This rank's calls, if a peer was ahead of them.
};

}  // namespace

CallsStarted calls_started_by(int rank, const Connection& connection, const Context& context) {
  CallsStarted started{};
  const std::byte* control = connection.windows.by_rank[rank]->data();
  connection.timeline->copy(started.data(), control + offsetof(Control, started), sizeof(started), context);
  return started;
}

Interrupt stop_if_kept_waiting(Communicator& communicator, const Context& context) {
  return [&communicator, context, start = Waiter::Clock::now()] {
    if (load_acquire(communicator.at().report->stopped) != 0) return;
    if (seconds_since(start) > std::min(communicator.config().timeout / 4, kSecondsBehind))
      communicator.stop_with({.mismatch = left_for_rendezvous(communicator.at().rank)}, context);
  };
}

Interrupt watch_for_calls(const RankGroup& group, Device device, const Context& context) {
  using Samples = std::map<std::weak_ptr<void>, Sample, std::owner_less<>>;  // By exchange.
  return [&group, device, context, start = Waiter::Clock::now(), samples = Samples()]() mutable {
    for (const StopGroup::OpenExchange& entry : StopGroup::exchanges_on(group)) {
      Communicator& exchange = *entry.communicator;
      Sample& sample = samples.try_emplace(entry.owner, Sample{start, {}}).first->second;
      const auto lock = exchange.try_lock();
      if (!lock || exchange.closing() || seconds_since(sample.taken) < exchange.config().timeout / 4)
        continue;
      if (exchange.has_stopped()) continue;
      const Context where = exchange.config().device == device ? context : Context{};
      const CallsStarted own = calls_started_by(group.rank, exchange.connection(), where);
      const bool behind = any_peer_ahead(own, exchange.connection(), where);
      if (behind && sample.behind_at == own) {
        exchange.stop_with({.mismatch = left_for_rendezvous(group.rank)}, where);
        exchange.throw_own_stop();
      }
      sample = {Waiter::Clock::now(), behind ? std::optional(own) : std::nullopt};
    }
  };
}

}  // namespace tokenyard
