// Makes and checks the public Route, whose tensors are slices of one plan. layout/route_layout.h has the
// plan's layout.
#pragma once

#include <cstdint>

#include "exchange/layout/route_layout.h"
#include "exchange/protocol/endpoint.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

RouteView view_of(const Endpoint& at, const Route& route);
void check_route(const Endpoint& at, Device device, const Tensor& plan, std::int64_t tokens,
                 std::int64_t capacity);

// A route for `tokens` tokens, with all but its capacity and expected rows filled in.
Route allocate_route(const Endpoint& at, std::int64_t tokens, Device device, const Context& context);
Route route_over(const Endpoint& at, Device device, const Tensor& plan, std::int64_t tokens,
                 std::int64_t capacity);
void set_capacity(Route& route, std::int64_t capacity, std::int64_t expected_total, bool invariant = false);

}  // namespace tokenyard
