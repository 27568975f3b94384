// Checks the arguments of a combine or of a dispatch's backward call, allocates its results, and makes the
// CombineCall or ReturnCall that the back ends take.
#pragma once

#include <optional>
#include <vector>

#include "exchange/protocol/returns.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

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
