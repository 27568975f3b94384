// The host's view of seating.h: which experts each rank holds, and which ranks are excluded.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "tokenyard/exchange.h"

namespace tokenyard {

class Roster {
 public:
  Roster() = default;

  // Checks the placement. With none, ranks hold consecutive experts. `excluded` ranks must hold nothing, and
  // only if there are any may an expert be left out.
  Roster(int experts, int ranks, const std::optional<ExpertsByRank>& placement,
         std::vector<int> excluded = {});

  // The others keep their seats.
  Roster without(std::vector<int> excluded) const;

  // If it fits the present seats, it keeps their numbers.
  Roster moved_to(const ExpertsByRank& placement) const;

  const ExpertsByRank& placement() const { return placement_; }
  const std::vector<int>& excluded() const { return excluded_; }
  int seats() const { return seats_; }

  // Whether every rank holds as many experts as in `other`.
  bool fits_seats_of(const Roster& other) const;

  // The window's table. It is empty if every seat is its expert's id.
  std::vector<std::byte> table() const;

  // One word, the same for equal placements.
  std::string digest() const;

 private:
  int experts_ = 0;
  int seats_ = 0;
  ExpertsByRank placement_;
  std::vector<int> excluded_;
};

}  // namespace tokenyard
