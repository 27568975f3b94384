// Checks a call's arguments, allocates its results, and makes the plain data that the back ends take.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "exchange/protocol/returns.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

Shape checked_shape(const ExchangeConfig& config, int ranks);
GpuLink link_of(const ExchangeConfig& config);
WindowLayout layout_for(const Shape& shape, Device device);

// The most rows that one rank can get from `max_tokens` tokens a rank.
std::int64_t worst_case_rows(const Endpoint& at, std::int64_t max_tokens, std::int64_t align);

void check_dispatch(const Endpoint& at, Device device, const Values& x, const Routing& routing,
                    const std::optional<Tensor>& weights, const DispatchOptions& options);

// A route for `tokens` tokens, with all but its capacity and expected rows filled in.
Route allocate_route(const Endpoint& at, std::int64_t tokens, Device device, const Context& context);
Route route_over(const Endpoint& at, Device device, const Tensor& plan, std::int64_t tokens,
                 std::int64_t capacity);
void set_capacity(Route& route, std::int64_t capacity, std::int64_t expected_total);

// `ids` is null along an earlier route.
DispatchCall make_dispatch(const Endpoint& at, const Values& x, const Tensor* ids,
                           const std::optional<Tensor>& weights, const DispatchOptions& options,
                           const Route& route);

// Allocates `route.capacity` rows in `options.format`, and points `call` at them.
Dispatched allocate_rows(DispatchCall& call, const Route& route, bool weighted,
                         const DispatchOptions& options, const Context& context);

void check_combine(const Endpoint& at, Device device, const Tensor& y, const Route& route,
                   const CombineOptions& options);
CombineCall make_combine(const Endpoint& at, const Tensor& y, const Route& route,
                         const CombineOptions& options);

// For a split call: room for the biases that the caller may reuse, which must last until it has finished.
std::vector<Tensor> allocate_biases(CombineCall& call, const CombineOptions& options, const Context& context);

// Points `call` at `out`, or else at a new tensor.
Tensor allocate_out(CombineCall& call, const std::optional<Tensor>& out, const Route& route,
                    const Context& context);

// These check their arguments too.
ReturnCall make_return(const Endpoint& at, Device device, const Tensor& grad_rows,
                       const std::optional<Tensor>& grad_weights, const Route& route);
ReturnCall make_return(const Endpoint& at, Device device, const Tensor& y, const Tensor& values,
                       const Route& route, const CombineOptions& options);
DispatchGradients allocate_gradients(ReturnCall& call, const Route& route, const Context& context,
                                     const std::optional<Tensor>& out = {});

}  // namespace tokenyard
