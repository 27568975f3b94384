// Finds who is at fault when an exchange across hosts has stopped.
//
// A rank knows only whom it was waiting for: its suspects. Those may have been waiting for someone else. So
// each rank that stops posts its suspects in the store. A suspect that posts is alive, and its own suspects
// take its place. The ranks that never post are the verdict.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "transport/bootstrap.h"

namespace tokenyard {

class FailureDetector {
 public:
  explicit FailureDetector(const Bootstrap& bootstrap);

  // From any thread. Only the first call counts. `mismatch` says how the ranks' calls differed, if they did.
  void post_suspects(const std::vector<int>& suspects, const std::string& mismatch = {});

  // For ranks that are being excluded, so that they learn of it if they wake.
  void post_verdict(const std::vector<int>& ranks);

  // Waits for the suspects to post, until a second after this rank did. If all do, as when a link is cut, or
  // if the store is out of reach, it returns the suspects. If any rank has found a mismatch, it throws
  // MismatchError.
  std::vector<int> at_fault(const std::vector<int>& suspects);

 private:
  void post(const std::string& name, const std::vector<int>& ranks) const;
  std::optional<std::vector<int>> read(const std::string& name) const;
  std::set<int> silent_among(const std::vector<int>& suspects) const;

  std::shared_ptr<Store> store_;
  std::string prefix_;
  int rank_;
  std::once_flag posted_;
  Waiter::Clock::time_point deadline_;
  bool store_works_ = true;
};

}  // namespace tokenyard
