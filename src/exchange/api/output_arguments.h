// Checks a dispatch's DispatchOutputs and `by_token`, and makes the plain data of them.
#pragma once

#include "exchange/protocol/call.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

// The dispatch's other arguments have been checked. `format` is that of its rows.
void check_outputs(const Endpoint& at, Device device, Format format, const Routing& routing,
                   const DispatchOptions& options);
void set_outputs(DispatchCall& call, const DispatchOptions& options);

}  // namespace tokenyard
