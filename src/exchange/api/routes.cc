#include "exchange/api/routes.h"

#include <algorithm>

#include "core/checks.h"
#include "tokenyard/limits.h"

namespace tokenyard {

RouteView view_of(const Endpoint& at, const Route& route) {
  RouteView view(at.shape(), at.groups(), static_cast<int>(route.tokens));
  view.attach(route.plan.as<std::int32_t>());
  view.max_tokens = static_cast<int>(std::clamp<std::int64_t>(
      route.max_tokens.value_or(at.shape().max_tokens), route.tokens, at.shape().max_tokens));
  return view;
}

void check_route(const Endpoint& at, Device device, const Tensor& plan, std::int64_t tokens,
                 std::int64_t capacity) {
  require_range("the route's tokens", tokens, 0, at.shape().max_tokens);
  require_range("the route's capacity", capacity, 0, kMaxRows);
  const RouteView view(at.shape(), at.groups(), static_cast<int>(tokens));
  require_tensor("the route's plan", plan, device, {{"words", view.words()}});
  require_dtype("the route's plan", plan, {DType::kInt32});
  require_range("the stride of the route's plan", plan.strides[0], 1, 1);
}

Route allocate_route(const Endpoint& at, std::int64_t tokens, Device device, const Context& context) {
  const RouteView view(at.shape(), at.groups(), static_cast<int>(tokens));
  return route_over(at, device, context.allocate({view.words()}, DType::kInt32, device), tokens, 0);
}

Route route_over(const Endpoint& at, Device device, const Tensor& plan, std::int64_t tokens,
                 std::int64_t capacity) {
  check_route(at, device, plan, tokens, capacity);
  const RouteView view(at.shape(), at.groups(), static_cast<int>(tokens));
  Route route;
  route.plan = plan;
  route.groups.starts = route.plan.slice(0, RouteView::kStarts, at.groups());
  route.groups.counts = route.plan.slice(0, view.counts_offset(), at.groups());
  route.rows_needed = route.plan.slice(0, RouteView::kRowsNeeded, 1);
  route.remote_tokens = route.plan.slice(0, RouteView::kRemoteTokens, 1);
  route.tokens = tokens;
  route.capacity = capacity;
  return route;
}

void set_capacity(Route& route, std::int64_t capacity, std::int64_t expected_total, bool invariant) {
  route.capacity = capacity;
  const std::int64_t groups = std::max<std::int64_t>(route.groups.counts.shape[0], 1);
  route.groups.expected_rows = std::max<std::int64_t>(ceil_div(std::min(capacity, expected_total), groups),
                                                      invariant ? kLeastInvariantRows : 1);
}

}  // namespace tokenyard
