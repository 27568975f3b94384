// Which experts each rank holds, and which ranks are excluded, as the host sees it.
//
// Kernels do not see a placement. They know only physical experts, each of which is one copy of an expert on
// one rank, numbered as in partition.h. A Placement gives those numbers, and the table that maps ids to them.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "tokenyard/exchange.h"

namespace tokenyard {

class Placement {
 public:
  Placement() = default;

  // Checks the placement. With none, ranks hold consecutive experts. `excluded` ranks must hold nothing, and
  // only if there are any may an expert be left out.
  Placement(int experts, int ranks, const std::optional<ExpertsByRank>& by_rank,
            std::vector<int> excluded = {});

  // With no experts on the `excluded` ranks. The other ranks' physical experts keep their numbers.
  Placement without(std::vector<int> excluded) const;

  // Another placement on the same ranks. If each rank holds as many experts as now, the numbers are kept.
  Placement moved_to(const ExpertsByRank& by_rank) const;

  const ExpertsByRank& by_rank() const { return by_rank_; }
  const std::vector<int>& excluded() const { return excluded_; }
  int physical_experts() const { return physical_experts_; }

  // Whether every rank holds as many experts as in `other`.
  bool same_group_counts(const Placement& other) const;

  // The table of replicas.h. It is empty if each physical expert's number is its expert's id.
  std::vector<std::byte> table() const;

  // One word, the same for equal placements.
  std::string digest() const;

 private:
  int experts_ = 0;
  int physical_experts_ = 0;
  ExpertsByRank by_rank_;
  std::vector<int> excluded_;
};

}  // namespace tokenyard
