// Membership owns who takes part in an exchange: which ranks, on which hosts, with which experts. Nothing
// else changes that.
//
// Each change is collective, through the group's store. It begins an epoch, which voids routes and pending
// calls:
//
//   change        who takes part afterwards                 windows
//   set-up        all but the config's `excluded`           the first
//   exclude()     all but those that any rank names         fresh
//   recover()     those that call it in time                fresh
//   rebalance()   the same ranks, with another placement    kept, unless a rank's expert count changes
//
// A change that fails when it may have taken effect on some ranks leaves the exchange stopped, until a later
// exclude() or recover() succeeds.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "exchange/membership/setup.h"
#include "exchange/runtime/sequencer.h"

namespace tokenyard {

class Membership {
 public:
  // Collective over `group`: the first set-up, which connects the sequencer's communicator.
  Membership(RankGroup group, Sequencer& sequencer);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  // Lets the rank's other exchanges on the group find this one. `owner` keeps it and its sequencer alive.
  void publish(const std::shared_ptr<void>& owner);

  const Members& members() const { return members_; }

  // Exchange's methods of the same names. Each is collective, and takes the communicator's lock. recover()
  // takes those of all the rank's exchanges on the group, the oldest first.
  void exclude(const std::vector<int>& ranks, const Context& context);
  std::vector<int> recover(std::optional<double> timeout, const Context& context);
  void rebalance(const ExpertsByRank& by_rank, const WeightMove& move, const Context& context);

  // Once the exchange has closed: lets go of the group's store and link. members() stays as it is.
  void release_group() { group_ = {}; }

 private:
  class Recovery;

  static std::shared_ptr<Membership> of(const StopGroup::OpenExchange& entry);
  const ExchangeConfig& config() const { return communicator_.config(); }
  const std::vector<int>& excluded() const { return members_.placement.excluded(); }
  Purpose purpose_of(const char* call, Purpose::Kind kind) const;
  void limit_store_waits() const;

  void begin_epoch();
  void rejoin(Bootstrap& bootstrap, const Context& context);
  void reconnect(Bootstrap& bootstrap, const Placement& placement, int rebalances, const Context& context);
  void move_weights(Bootstrap& bootstrap, const WeightMove& move, Communicator::Lock& lock,
                    const Context& context);

  RankGroup group_;
  Sequencer& sequencer_;
  Communicator& communicator_;
  Members members_;
  int first_setup_ = 0;  // Its number on the group, by which all ranks know this exchange.
  std::uint32_t epoch_ = kFirstEpoch;

  std::vector<int> being_excluded_;  // The ranks named in calls of exclude() that have not succeeded.

  bool recovered_ = false;       // Whether this epoch began with recover().
  bool closed_by_peer_ = false;  // Whether recover() found that another rank has closed this exchange.

  int rebalances_ = 0;                   // How many have taken effect on this rank.
  std::optional<Placement> unfinished_;  // Of a rebalance that failed here, but perhaps not on every rank.
  bool refused_alone_ =
      false;  // Whether the last rebalance had a bad argument, and no peer came to hear of it.
};

}  // namespace tokenyard
