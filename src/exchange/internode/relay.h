// One rank's part in an exchange that crosses hosts. job.h has the idea.
//
// Trips run beside the caller's work, in the order in which calls start. So a call's transfers begin at its
// start, and do not depend on when, or in what order, this rank finishes its calls.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "exchange/internode/relay_call.h"
#include "transport/failure_detector.h"
#include "transport/topology.h"

namespace tokenyard::relay {

class Relay {
 public:
  // Collective. `config` outlives it.
  Relay(Bootstrap& bootstrap, const Endpoint& at, const Topology& topology, const ExchangeConfig& config);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  // A graph that has captured a call needs this, and nothing else of the relay's.
  const std::shared_ptr<Courier>& courier() const { return courier_; }

  // Once `request` is made, no transfer is waited for. It outlives the relay.
  void watch(StopRequest& request) { request_ = &request; }

  // A call takes a berth when it starts, and leaves it when it finishes.
  int free_berth(Box box, bool capturing) const;

  // The steps of one half of a call: the host's, with the network's added.
  std::unique_ptr<Steps> around(std::unique_ptr<Steps> host, int berth, const Context& context,
                                bool capturing);

  std::int64_t bytes_sent() const { return load_acquire(courier_->ledger().link.bytes_sent); }

  // Once this rank has stopped. These two are as in RollCall.
  std::vector<int> at_fault();
  void convict(const std::vector<int>& ranks) { roll_call_.convict(ranks); }

  // Tells the other hosts why this rank has stopped, or why its link has, if either has.
  void answer_roll_call();

 private:
  class RelayedSteps;

  struct Berth {
    bool taken = false;
    Job job;
  };

  std::vector<int> suspects(const RankSet& blamed) const;

  Endpoint at_;
  Topology topology_;
  const ExchangeConfig& config_;
  Partners partners_;
  Depot depot_;
  std::array<std::vector<Berth>, kBoxes> berths_;
  RollCall roll_call_;
  std::shared_ptr<Courier> courier_;
  std::atomic<StopRequest*> request_{nullptr};
  std::jthread ticker_;  // It answers the roll call, even if the caller is busy.
};

}  // namespace tokenyard::relay
