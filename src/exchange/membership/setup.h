// The collective part of making an Exchange.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "exchange/internode/relay.h"
#include "exchange/protocol/backend.h"
#include "placement/placement.h"
#include "tokenyard/exchange.h"
#include "transport/connect.h"

namespace tokenyard {

// The route of a dispatch that failed has epoch 0.
inline constexpr std::uint32_t kFirstEpoch = 1;

struct Connection {
  Window& window() const { return *windows.by_rank[at.rank]; }

  // Points `at` to the window.
  void bind_window();

  Endpoint at;
  Placement placement;
  int setup = 0;           // Its number on the group.
  std::vector<int> hosts;  // Each rank's.
  std::string links;       // For people to read.
  std::int64_t bytes = 0;  // Of this rank's window and staging area.
  Windows windows;
  std::shared_ptr<Window> sink;  // Takes the flags and metadata for excluded ranks, if there are any.
  // These two wait for their work when they go, so they go before the windows.
  std::shared_ptr<Timeline> timeline;
  std::unique_ptr<internode::Relay> relay;  // If there are several hosts.
};

// Checks that the ranks' arguments are valid and agree, then connects their windows. `meanwhile` is as for
// Bootstrap::rendezvous.
Connection set_up(const RankGroup& group, const ExchangeConfig& config, const Interrupt& meanwhile);

// The same with fresh windows, in place of `last`, whose timeline and status go on.
Connection set_up_again(Bootstrap& bootstrap, const ExchangeConfig& config, const Placement& placement,
                        const Connection& last, std::uint32_t epoch);

// Of each rank's names and values, separated by spaces. It throws ValueError if they differ.
void require_agreement(const Bootstrap& bootstrap, const std::vector<std::string>& descriptions);

// Writes the roster's table and the epoch into a window, which no kernel may be using.
void write_epoch(Window& window, const WindowLayout& layout, const Placement& placement, std::uint32_t epoch);

}  // namespace tokenyard
