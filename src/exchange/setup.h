// The collective part of making an Exchange.
#pragma once

#include <memory>

#include "exchange/backend.h"
#include "tokenyard/exchange.h"
#include "transport/connect.h"

namespace tokenyard {

struct Connection {
  Endpoint at;
  Windows windows;
  std::unique_ptr<Timeline> timeline;  // Last, so that it waits for the kernels before the windows go.
};

// Checks that the ranks' arguments are valid and agree, then connects their windows.
Connection set_up(const RankGroup& group, const ExchangeConfig& config);

}  // namespace tokenyard
