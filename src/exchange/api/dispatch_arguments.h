// Checks a dispatch's arguments, allocates its results, and makes the DispatchCall that the back ends take.
#pragma once

#include <cstdint>
#include <optional>

#include "exchange/protocol/call.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

// The most rows that one rank can get from `max_tokens` tokens a rank.
std::int64_t worst_case_rows(const Endpoint& at, std::int64_t max_tokens, std::int64_t align);

void check_dispatch(const Endpoint& at, Device device, const Values& x, const Routing& routing,
                    const std::optional<Tensor>& weights, const DispatchOptions& options);

// `ids` is null along an earlier route.
DispatchCall make_dispatch(const Endpoint& at, const Values& x, const Tensor* ids,
                           const std::optional<Tensor>& weights, const DispatchOptions& options,
                           const Route& route);

// Allocates `route.capacity` rows in `options.format`, and points `call` at them.
Dispatched allocate_rows(DispatchCall& call, const Route& route, bool weighted,
                         const DispatchOptions& options, const Context& context);

}  // namespace tokenyard
