// Kernels for the route of a local exchange that was made for exactly its tokens, of which there are some.
#pragma once

#include "exchange/layout/route_layout.h"
#include "layer/gathering.h"

namespace tokenyard::gpu {

inline RouteView local_view(const Route& route) {
  const auto tokens = static_cast<int>(route.tokens);
  RouteView view({.ranks = 1, .top_k = static_cast<int>(route.capacity / tokens), .max_tokens = tokens},
                 static_cast<int>(route.groups.counts.shape[0]), tokens);
  view.attach(route.plan.as<std::int32_t>());
  return view;
}

// As many as every GPU has the shared memory for.
inline constexpr int kMaxPlannedExperts = 1024;

// Fills the route's plan and the rows' weights, as a dispatch would.
void plan_rows(const Tensor& topk_ids, const Tensor& topk_weights, const Route& route,
               const Tensor& row_weights, const Context& context);

RowIndices index_rows(const Route& route, const Context& context);

}  // namespace tokenyard::gpu
