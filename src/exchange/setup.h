// The collective part of making an Exchange.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "exchange/backend.h"
#include "exchange/relay/relay.h"
#include "tokenyard/exchange.h"
#include "transport/connect.h"

namespace tokenyard {

struct Connection {
  Endpoint at;
  std::vector<int> hosts;  // Each rank's.
  std::string links;       // For people to read.
  std::int64_t bytes = 0;  // Of this rank's window and depot.
  Windows windows;
  // These two wait for their work when they go, so they go before the windows.
  std::unique_ptr<Timeline> timeline;
  std::unique_ptr<relay::Relay> relay;  // If there are several hosts.
};

// Checks that the ranks' arguments are valid and agree, then connects their windows.
Connection set_up(const RankGroup& group, const ExchangeConfig& config);

}  // namespace tokenyard
