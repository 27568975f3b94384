// One rank's part in an exchange that crosses hosts. job.h has the idea.
//
// Relay calls run beside the caller's work, in the order in which calls start. So a call's transfers begin at
// its start, and do not depend on when, or in what order, this rank finishes its calls.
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

namespace tokenyard::internode {

class Relay {
 public:
  // Collective. `config` outlives it.
  Relay(Bootstrap& bootstrap, const Endpoint& at, const Topology& topology, const ExchangeConfig& config);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  // A graph that has captured a call needs this, and nothing else of the relay's.
  const std::shared_ptr<RelayExecutor>& executor() const { return executor_; }

  // Once `request` is made, no transfer is waited for. It outlives the relay.
  void watch(StopRequest& request) { request_ = &request; }

  // A call takes a staging slot when it starts, and leaves it when it finishes.
  int free_staging_slot(Box box, bool capturing) const;

  // The steps of one half of a call: those within the `host`, with the network's added.
  std::unique_ptr<Steps> around(std::unique_ptr<Steps> host, int staging_slot, const Context& context,
                                bool capturing);

  std::int64_t bytes_sent() const { return load_acquire(executor_->report().link.bytes_sent); }

  // Once this rank has stopped. These two are as in FailureDetector.
  std::vector<int> at_fault();
  void post_verdict(const std::vector<int>& ranks) { failure_detector_.post_verdict(ranks); }

  // Tells the other hosts why this rank has stopped, or why its link has, if either has.
  void report_failure();

 private:
  class RelayedSteps;

  struct StagingSlot {
    bool taken = false;
    Job job;
  };

  std::vector<int> suspects(const RankSet& blamed) const;

  Endpoint at_;
  Topology topology_;
  const ExchangeConfig& config_;
  Partners partners_;
  StagingLayout staging_;
  std::array<std::vector<StagingSlot>, kBoxes> staging_slots_;
  FailureDetector failure_detector_;
  std::shared_ptr<RelayExecutor> executor_;
  std::atomic<StopRequest*> request_{nullptr};
  std::jthread polling_thread_;  // It calls report_failure(), even if the caller is busy.
};

}  // namespace tokenyard::internode
