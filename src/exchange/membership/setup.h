// One set-up, as Membership makes it. The ranks check that their arguments are valid and agree, work out
// which of them share a host, make their windows and map each other's, and start the link between the hosts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "exchange/runtime/connection.h"
#include "placement/placement.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

// The route of a dispatch that failed has epoch 0.
inline constexpr std::uint32_t kFirstEpoch = 1;

// Who takes part.
struct Members {
  int setup = 0;           // The number of the set-up on the group.
  Placement placement;     // Each rank's experts, and the excluded ranks.
  std::vector<int> hosts;  // Each rank's, or -1 if it is excluded.
  std::string links;       // Why the hosts are these and what joins them, for people to read.
};

struct SetUp {
  Members members;
  Connection connection;
};

// Collective: an exchange's first set-up. `meanwhile` is as for Bootstrap::rendezvous.
SetUp set_up(const RankGroup& group, const ExchangeConfig& config, const Interrupt& meanwhile);

// Collective: a later one, in place of `last`, whose timeline and status go on.
SetUp set_up_again(Bootstrap& bootstrap, const ExchangeConfig& config, const Placement& placement,
                   const Connection& last, std::uint32_t epoch);

// Each rank's description is a list of names and values, separated by spaces. It throws ValueError if they
// differ.
void require_agreement(const Bootstrap& bootstrap, const std::vector<std::string>& descriptions);

}  // namespace tokenyard
