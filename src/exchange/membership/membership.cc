// The first set-up, exclude(), and the move to fresh windows that recover() and rebalance() use too.
#include "exchange/membership/membership.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/membership/deadlock.h"

namespace tokenyard {

Membership::Membership(RankGroup group, Sequencer& sequencer)
    : group_(std::move(group)), sequencer_(sequencer), communicator_(sequencer.communicator()) {
  SetUp first = set_up(group_, config(), watch_for_calls(group_, config().device, {}));
  members_ = std::move(first.members);
  first_setup_ = members_.setup;
  communicator_.connect(group_, std::move(first.connection));
  begin_epoch();
}

// The stop group lists the rank's exchanges. Each one's owner there points to its Membership.
void Membership::publish(const std::shared_ptr<void>& owner) {
  communicator_.stop_group().set_owner(std::shared_ptr<Membership>(owner, this));
}

std::shared_ptr<Membership> Membership::of(const StopGroup::OpenExchange& entry) {
  return std::static_pointer_cast<Membership>(entry.owner);
}

Purpose Membership::purpose_of(const char* call, Purpose::Kind kind) const {
  return {text(call, " on the Exchange of set-up ", first_setup_), kind, first_setup_};
}

// After a failure, whoever serves the store may be gone too.
void Membership::limit_store_waits() const {
  if (group_.store) group_.store->limit_waits(std::max(config().timeout, 1.0));
}

void Membership::begin_epoch() {
  sequencer_.begin_epoch();
  recovered_ = closed_by_peer_ = false;
  communicator_.begin_epoch(members_.placement);
}

// Sets up fresh windows. The last ones stay as they are, so a rank that no longer takes part writes only into
// memory that nobody reads.
void Membership::reconnect(Bootstrap& bootstrap, const Placement& placement, int rebalances,
                           const Context& context) {
  try {
    communicator_.retire_connection(placement.excluded(), context);
    SetUp fresh = set_up_again(bootstrap, config(), placement, communicator_.connection(), epoch_ + 1);
    const bool same_groups = placement.physical_experts() == members_.placement.physical_experts() &&
                             placement.same_group_counts(members_.placement.without(placement.excluded()));
    communicator_.replace_connection(std::move(fresh.connection), same_groups);
    members_ = std::move(fresh.members);
    rebalances_ = rebalances;
    unfinished_.reset();
    ++epoch_;
    begin_epoch();
    communicator_.errors().resume(context);
    // Unmapping may wait for the device, so no peer's kernel may be waiting for this rank until it is done.
    bootstrap.all_gather([] { return std::string(); });
  } catch (...) {
    communicator_.errors().abandon(std::current_exception(), context);
    throw;
  }
}

// Goes on with the ranks that came to the bootstrap's rendezvous. If a rebalance failed here but took effect
// on any of them, it takes effect here too.
void Membership::rejoin(Bootstrap& bootstrap, const Context& context) {
  bootstrap.post_exclusions(first_setup_);
  const std::vector<std::string> rebalances = bootstrap.all_gather([this] { return text(rebalances_); });
  const bool finishes = unfinished_ && std::ranges::count(rebalances, text(rebalances_ + 1)) > 0;
  const Placement& placement = finishes ? *unfinished_ : members_.placement;
  reconnect(bootstrap, placement.without(bootstrap.excluded()), rebalances_ + (finishes ? 1 : 0), context);
  being_excluded_.clear();
}

void Membership::exclude(const std::vector<int>& ranks, const Context& context) {
  const Traced range("tokenyard exclude");
  const auto lock = communicator_.lock_open();
  communicator_.refuse_capture("exclude()", context);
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
  communicator_.wait_for_all_calls(context);
  if (fault) {
    communicator_.stop_with(fault, context);
    if (const auto& relay = communicator_.connection().relay) relay->post_verdict(ranks);
  }
  limit_store_waits();

  being_excluded_.insert(being_excluded_.end(), ranks.begin(), ranks.end());
  std::vector<int> absent = excluded();
  absent.insert(absent.end(), being_excluded_.begin(), being_excluded_.end());
  Bootstrap bootstrap(group_, purpose_of("exclude()", Purpose::Kind::kExcluding), config().timeout,
                      config().interrupt, absent);
  bootstrap.rendezvous(stop_if_kept_waiting(communicator_, context));
  rejoin(bootstrap, context);
}

}  // namespace tokenyard
