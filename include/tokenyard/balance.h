// Plans which ranks hold which experts, so that each rank has about the same load.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tokenyard {

struct BalanceOptions {
  std::int64_t spare = 0;    // Places on each rank, beyond the experts that it owns by default.
  std::vector<int> hosts{};  // Each rank's host, as in Exchange::hosts(). If empty, there is one.
};

// Each rank's experts, in rising order. `loads` has an entry for each expert, such as its rows.
// The spare places go to replicas of the busiest experts, which share their expert's load evenly and are
// spread over the hosts. The same arguments give the same plan on every rank.
std::vector<std::vector<int>> balance(std::span<const double> loads, int ranks,
                                      const BalanceOptions& options = {});

}  // namespace tokenyard
