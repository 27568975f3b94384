// The collective steps of one set-up, over the group's store. Each has a deadline and names who missed it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/waiter.h"
#include "tokenyard/errors.h"
#include "tokenyard/rank_group.h"

namespace tokenyard {

// "rank 0 gave up on ranks 2, 3 in <what>", and what to check.
PeerTimeout peer_timeout(int rank, double seconds, const std::vector<int>& at_fault, std::string_view what);

// Ranks as a store's value.
std::string write_ranks(const std::vector<int>& ranks);
std::vector<int> read_ranks(const std::string& written);

class Bootstrap {
 public:
  Bootstrap(RankGroup group, double timeout, Interrupt interrupt, const std::vector<int>& excluded = {});

  int rank() const { return group_.rank; }
  int size() const { return group_.size; }
  const RankGroup& group() const { return group_; }
  int number() const { return setup_; }
  double timeout() const { return timeout_; }
  const Interrupt& interrupt() const { return interrupt_; }

  // The ranks that take part, and those that do not.
  const std::vector<int>& present() const { return present_; }
  std::vector<int> excluded() const;

  // How long a step waits. Ranks that have just found a failure need longer than the timeout to meet.
  double patience() const { return timeout_ + leeway_; }

  // Goes on without `ranks`, and without any that a remaining rank names. Each such rank is told so if it
  // tries the same, given the number of the last set-up that it was part of.
  void exclude(const std::vector<int>& ranks, int last_setup);

  // Runs `step` and returns its results on all ranks, empty for the excluded. If it throws on one rank, every
  // rank throws.
  std::vector<std::string> all_gather(const std::function<std::string()>& step);

 private:
  std::string key(int rank) const;
  void post(char kind, const std::string& body) const;
  std::vector<std::string> collect();
  void drop(const std::vector<int>& ranks);

  RankGroup group_;
  double timeout_;
  Interrupt interrupt_;
  std::vector<int> present_;
  double leeway_ = 0;
  int setup_ = 0;  // Counts this rank's set-ups on the group, so that each has its own keys.
  int step_ = 0;
};

}  // namespace tokenyard
