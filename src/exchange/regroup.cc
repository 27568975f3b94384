// How an exchange goes on with fewer ranks, or with another placement.
#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/sequencer.h"

namespace tokenyard {
namespace {

void meet(Bootstrap& bootstrap) {
  bootstrap.all_gather([] { return std::string(); });
}

}  // namespace

// Every wait among them has a deadline.
void Sequencer::wait_for_all_calls(const Context& context) {
  Timeline& timeline = *connection_.timeline;
  timeline.follow(context);
  timeline.mark(context);
  timeline.drain(config_.interrupt);
}

// The last windows stay as they are, so a rank that is no longer part of this writes only into dead memory.
void Sequencer::reconnect(Bootstrap& bootstrap, const Roster& roster, const Context& context) {
  try {
    counters_.collect(connection_, context);
    connection_.relay.reset();
    at().report->stopped = 0;
    // NVSHMEM allocates only with all the ranks that it started with.
    if (!roster.excluded().empty()) config_.link = GpuLink::kNccl;
    Connection fresh = set_up_again(bootstrap, config_, roster, connection_, epoch_ + 1);
    replace_connection(std::move(fresh));
    ++epoch_;
    begin_epoch();
    findings_.resume(context);
    // Unmapping may wait for the device, so no peer's kernel may be waiting for this rank until it is done.
    meet(bootstrap);
  } catch (...) {
    findings_.abandon(std::current_exception(), context);
    throw;
  }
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
                            ", which is this rank. If its peers have given up on it, close the exchange."));
    }
    fault.blamed.add(rank);
  }
  wait_for_all_calls(context);
  // Ranks that wait for this one then stop at once, and name the right ranks.
  if (fault) {
    make_steps(config_.device, {.stream = context.stream}, config_.interrupt)->stop(at(), fault);
    wait_for_all_calls(context);
    if (connection_.relay) connection_.relay->convict(ranks);
  }
  if (group_.store) group_.store->limit_waits(std::max(config_.timeout, 1.0));

  being_excluded_.insert(being_excluded_.end(), ranks.begin(), ranks.end());
  Bootstrap bootstrap(group_, config_.timeout, config_.interrupt, connection_.roster.excluded());
  bootstrap.exclude(being_excluded_, connection_.setup);
  reconnect(bootstrap, connection_.roster.without(bootstrap.excluded()), context);
  being_excluded_.clear();
}

void Sequencer::rebalance(const ExpertsByRank& placement, const WeightMove& move, const Context& context) {
  const Traced range("tokenyard rebalance");
  auto lock = enter(context);
  refuse_capture("rebalance()", context);
  if (pending_ != decltype(pending_){}) throw ValueError("A call is pending. Finish it before rebalance().");
  const Roster roster = connection_.roster.moved_to(placement);
  Bootstrap bootstrap(group_, config_.timeout, config_.interrupt, roster.excluded());
  require_agreement(bootstrap, bootstrap.all_gather([&] {
    return text("placement ", roster.digest(), " bytes_per_expert ", move.bytes_per_expert);
  }));
  // No rank switches unless all have their weights.
  bootstrap.all_gather([&] {
    lock.unlock();
    try {
      if (move.run) move.run();
    } catch (...) {
      // The caller may have wrapped a PeerTimeout, which the other ranks need as it is.
      lock = enter(context);
      throw;
    }
    lock = enter(context);
    wait_for_all_calls(context);
    throw_if_stopped(context);
    return std::string();
  });
  if (roster.fits_seats_of(connection_.roster)) {
    counters_.collect(connection_, context);
    write_terms(connection_.window(), at().layout, roster, ++epoch_);
    connection_.roster = roster;
    begin_epoch();
  } else {
    reconnect(bootstrap, roster, context);
  }
}

}  // namespace tokenyard
