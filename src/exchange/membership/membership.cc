// How an exchange goes on with fresh windows, and how peers learn that a rank has left its calls for that.
#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/protocol/mismatch.h"
#include "exchange/runtime/sequencer.h"

namespace tokenyard {
namespace {

// Peers need no longer than this to get through the calls that this rank has finished.
constexpr double kSecondsBehind = 0.5;

double seconds_since(Waiter::Clock::time_point start) {
  return std::chrono::duration<double>(Waiter::Clock::now() - start).count();
}

}  // namespace

Purpose Sequencer::purpose_of(const char* call, Purpose::Kind kind) const {
  return {text(call, " on the Exchange of set-up ", origin_), kind, origin_};
}

// Every wait among them has a deadline.
void Sequencer::wait_for_all_calls(const Context& context) {
  Timeline& timeline = *connection_.timeline;
  timeline.follow(context);
  timeline.mark(context);
  timeline.drain(config_.interrupt);
}

// Ranks that wait for this one then stop at once, and give the same reason.
void Sequencer::stop_with(const Fault& fault, const Context& context) {
  connection_.timeline->follow(context);
  make_steps(config_.device, {.stream = context.stream}, config_.interrupt)->stop(at(), fault);
  wait_for_all_calls(context);
}

// For a rank that will make no more calls on these windows.
Interrupt Sequencer::stop_if_kept_waiting(const Context& context) {
  return [this, context, start = Waiter::Clock::now()] {
    if (load_acquire(at().report->stopped) != 0) return;
    if (seconds_since(start) > std::min(config_.timeout / 4, kSecondsBehind))
      stop_with({.mismatch = left_for_rendezvous(at().rank)}, context);
  };
}

std::array<CallNumber, kBoxes> Sequencer::calls_started_by(int rank, const Context& context) const {
  std::array<CallNumber, kBoxes> started{};
  const std::byte* control = connection_.windows.by_rank[rank]->data();
  connection_.timeline->copy(started.data(), control + offsetof(Control, started), sizeof(started), context);
  return started;
}

// For a rank that waits in the store. It throws if a peer of this host has been waiting for it in a call for
// a quarter of the timeout, since each would go on to blame the other. `context` is for `device`.
Interrupt Sequencer::watch_for_calls(const RankGroup& group, Device device, const Context& context) {
  struct Sample {
    Waiter::Clock::time_point taken;
    std::optional<std::array<CallNumber, kBoxes>> behind_at;
  };
  return
      [&group, device, context, start = Waiter::Clock::now(), samples = std::map<int, Sample>()]() mutable {
        for (const auto& exchange : StopGroup::on(group)) {
          Sample& sample = samples.try_emplace(exchange->origin_, Sample{start, {}}).first->second;
          const std::unique_lock lock(exchange->mutex_, std::try_to_lock);
          if (!lock || exchange->closing_ || seconds_since(sample.taken) < exchange->config_.timeout / 4)
            continue;
          if (exchange->errors_.has_thrown() || load_acquire(exchange->at().report->stopped) != 0) continue;
          const Context where = exchange->config_.device == device ? context : Context{};
          const auto own = exchange->calls_started_by(group.rank, where);
          bool behind = false;
          for (int peer = 0; peer < group.size && !behind; ++peer) {
            if (!exchange->connection_.windows.by_rank[peer]) continue;
            const auto theirs = exchange->calls_started_by(peer, where);
            behind = static_cast<int>(theirs[kOutbox] - own[kOutbox] + theirs[kInbox] - own[kInbox]) > 0;
          }
          if (behind && sample.behind_at == own) {
            exchange->stop_with({.mismatch = left_for_rendezvous(group.rank)}, where);
            exchange->throw_own_stop();
          }
          sample = {Waiter::Clock::now(), behind ? std::optional(own) : std::nullopt};
        }
      };
}

// The last windows stay as they are, so a rank that is no longer part of this writes only into dead memory.
void Sequencer::reconnect(Bootstrap& bootstrap, const Placement& placement, int switches,
                          const Context& context) {
  try {
    counters_.collect(connection_, context);
    connection_.relay.reset();
    at().report->stopped = 0;
    config_.excluded = placement.excluded();
    Connection fresh = set_up_again(bootstrap, config_, placement, connection_, epoch_ + 1);
    replace_connection(std::move(fresh));
    switches_ = switches;
    unfinished_.reset();
    ++epoch_;
    begin_epoch();
    errors_.resume(context);
    // Unmapping may wait for the device, so no peer's kernel may be waiting for this rank until it is done.
    bootstrap.all_gather([] { return std::string(); });
  } catch (...) {
    errors_.abandon(std::current_exception(), context);
    throw;
  }
}

// With the ranks that have met.
void Sequencer::rejoin(Bootstrap& bootstrap, const Context& context) {
  bootstrap.post_exclusions(origin_);
  const std::vector<std::string> switches = bootstrap.all_gather([this] { return text(switches_); });
  const bool finishes = unfinished_ && std::ranges::count(switches, text(switches_ + 1)) > 0;
  const Placement& placement = finishes ? *unfinished_ : connection_.placement;
  reconnect(bootstrap, placement.without(bootstrap.excluded()), switches_ + (finishes ? 1 : 0), context);
  being_excluded_.clear();
}

void Sequencer::exclude(const std::vector<int>& ranks, const Context& context) {
  const Traced range("tokenyard exclude");
  const auto lock = lock_open();
  refuse_capture("exclude()", context);
  Fault fault;
  for (const int rank : ranks) {
    require_range("each of ranks", rank, 0, group_.size - 1);
    if (rank == group_.rank) {
      throw ValueError(text("ranks has ", rank,
                            ", which is this rank. If its peers have given up on it, call recover() on every "
                            "rank, which keeps it, or close the exchange."));
    }
    fault.blamed.add(rank);
  }
  wait_for_all_calls(context);
  if (fault) {
    stop_with(fault, context);
    if (connection_.relay) connection_.relay->post_verdict(ranks);
  }
  if (group_.store) group_.store->limit_waits(std::max(config_.timeout, 1.0));

  being_excluded_.insert(being_excluded_.end(), ranks.begin(), ranks.end());
  std::vector<int> absent = connection_.placement.excluded();
  absent.insert(absent.end(), being_excluded_.begin(), being_excluded_.end());
  Bootstrap bootstrap(group_, purpose_of("exclude()", Purpose::Kind::kExcluding), config_.timeout,
                      config_.interrupt, absent);
  bootstrap.rendezvous(stop_if_kept_waiting(context));
  rejoin(bootstrap, context);
}

}  // namespace tokenyard
