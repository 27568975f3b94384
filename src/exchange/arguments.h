// Checks a call's arguments, allocates its results, and makes the plain data that the back ends take.
#pragma once

#include <cstdint>
#include <optional>

#include "exchange/call.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

Shape checked_shape(const ExchangeConfig& config, int ranks);
WindowLayout layout_for(const Shape& shape, Device device);

// The most rows that one rank can get from `max_tokens` tokens a rank.
std::int64_t worst_case_rows(const Endpoint& at, std::int64_t max_tokens, std::int64_t align);

// `ids` is absent along an earlier route.
void check_tokens(const Shape& shape, Device device, const Tensor& x, const Tensor* ids,
                  const std::optional<Tensor>& weights);
void check_options(const Endpoint& at, std::int64_t tokens, const DispatchOptions& options);

// A route for `tokens` tokens, with all but its capacity and expected rows filled in.
Route allocate_route(const Endpoint& at, std::int64_t tokens, Device device, const Context& context);
void set_capacity(Route& route, std::int64_t capacity, std::int64_t expected_total);

DispatchCall make_dispatch(const Endpoint& at, const Tensor& x, const Tensor* ids,
                           const std::optional<Tensor>& weights, const Route& route);

// Allocates `route.capacity` rows, and points `call` at them.
Dispatched allocate_rows(DispatchCall& call, const Route& route, bool weighted, const Context& context);

// The result of a combine of `y`: `out` once it is checked, or a new tensor.
Tensor combine_output(const Shape& shape, const Tensor& y, std::int64_t tokens,
                      const std::optional<Tensor>& out, const Context& context);
void check_results(const Shape& shape, Device device, const Tensor& y, const Route& route,
                   const std::optional<Tensor>& weights);
CombineCall make_combine(const Endpoint& at, const Tensor& y, const Route& route,
                         const std::optional<Tensor>& weights, const Tensor& out);

}  // namespace tokenyard
