#include "exchange/arguments.h"

#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

RouteView view_of(const Endpoint& at, const Route& route) {
  RouteView view(at.shape(), at.groups(), static_cast<int>(route.tokens));
  view.attach(route.plan.as<std::int32_t>());
  return view;
}

}  // namespace

Shape checked_shape(const ExchangeConfig& config, int ranks) {
  require_range("num_experts", config.num_experts, 1, kMaxExperts);
  require_range("top_k", config.top_k, 1, kMaxTopK);
  require_range("hidden", config.hidden, 1, kMaxWidth);
  require_range("max_tokens", config.max_tokens, 0, kMaxRows);
  require_range("ranks × max_tokens × top_k, the most rows on one rank,",
                ranks * config.max_tokens * config.top_k, 0, kMaxRows);
  if (!std::isfinite(config.timeout) || config.timeout <= 0) {
    throw ValueError(
        text("timeout is ", config.timeout, ", but must be a positive, finite number of seconds."));
  }
  require_sms(config.sms);
  require_supported(config.device);
  return {ranks,
          static_cast<int>(config.num_experts),
          static_cast<int>(config.top_k),
          static_cast<int>(config.hidden),
          static_cast<int>(config.max_tokens),
          config.invariant};
}

WindowLayout layout_for(const Shape& shape, Device device) { return {shape, device.is_cuda() ? 2 : 4}; }

std::int64_t worst_case_rows(const Endpoint& at, std::int64_t max_tokens, std::int64_t align) {
  const std::int64_t rows = at.shape().ranks * max_tokens * at.shape().top_k;
  return (rows + std::min<std::int64_t>(at.layout.placement.most(), rows) * (align - 1)) / align * align;
}

void check_tokens(const Shape& shape, Device device, const Tensor& x, const Tensor* ids,
                  const std::optional<Tensor>& weights) {
  require_tensor("x", x, device, {{"tokens"}, {"hidden", shape.hidden}});
  require_values("x", x);
  const std::initializer_list<Dim> slots{{"tokens", x.shape[0]}, {"top_k", shape.top_k}};
  if (ids != nullptr) {
    require_tensor("topk_ids", *ids, device, slots);
    require_dtype("topk_ids", *ids, {DType::kInt32, DType::kInt64});
  }
  if (weights) {
    require_tensor("topk_weights", *weights, device, slots);
    if (weights->dtype != x.dtype) require_dtype("topk_weights", *weights, {DType::kFloat32, x.dtype});
  }
}

void check_options(const Endpoint& at, std::int64_t tokens, const DispatchOptions& options) {
  const std::int64_t most = at.shape().max_tokens;
  if (options.max_tokens) require_range("max_tokens", *options.max_tokens, 0, most);
  if (tokens > options.max_tokens.value_or(most)) {
    throw ValueError(text("x has ", tokens, " tokens, but ",
                          options.max_tokens ? "this call has" : "this Exchange was made with",
                          " max_tokens=", options.max_tokens.value_or(most),
                          ". Raise max_tokens or split the batch."));
  }
  if (options.capacity) require_range("capacity", *options.capacity, 0, kMaxRows);
  require_range("align", options.align, 1, kMaxRows);
  require_range("the most rows on one rank, with this align,", worst_case_rows(at, most, options.align), 0,
                kMaxRows);
}

Route allocate_route(const Endpoint& at, std::int64_t tokens, Device device, const Context& context) {
  const RouteView view(at.shape(), at.groups(), static_cast<int>(tokens));
  Route route;
  route.plan = context.allocate({view.words()}, DType::kInt32, device);
  route.groups.starts = route.plan.slice(0, RouteView::kStarts, at.groups());
  route.groups.counts = route.plan.slice(0, view.counts_offset(), at.groups());
  route.rows_needed = route.plan.slice(0, RouteView::kRowsNeeded, 1);
  route.remote_tokens = route.plan.slice(0, RouteView::kRemoteVisits, 1);
  route.tokens = tokens;
  return route;
}

void set_capacity(Route& route, std::int64_t capacity, std::int64_t expected_total) {
  route.capacity = capacity;
  const std::int64_t groups = std::max<std::int64_t>(route.groups.counts.shape[0], 1);
  route.groups.expected_rows =
      std::max<std::int64_t>(ceil_div(std::min(capacity, expected_total), groups), 1);
}

DispatchCall make_dispatch(const Endpoint& at, const Tensor& x, const Tensor* ids,
                           const std::optional<Tensor>& weights, const Route& route) {
  DispatchCall call;
  call.at = at;
  call.route = view_of(at, route);
  call.plan = ids != nullptr;
  call.tokens = static_cast<int>(x.shape[0]);
  call.x = Matrix(x);
  if (call.plan) call.ids = Matrix(*ids);
  call.weights = Matrix(weights);
  return call;
}

Dispatched allocate_rows(DispatchCall& call, const Route& route, bool weighted, const Context& context) {
  const Device device = route.plan.device;
  Dispatched got{context.allocate({route.capacity, call.at.shape().hidden}, call.x.dtype, device), {}, route};
  if (weighted) got.weights = context.allocate({route.capacity}, DType::kFloat32, device);
  call.capacity = static_cast<int>(route.capacity);
  call.rows = Matrix(got.rows);
  call.row_weights = Matrix(got.weights);
  return got;
}

Tensor combine_output(const Shape& shape, const Tensor& y, std::int64_t tokens,
                      const std::optional<Tensor>& out, const Context& context) {
  if (!out) return context.allocate({tokens, shape.hidden}, y.dtype, y.device);
  require_output(*out, y, {{"tokens", tokens}, {"hidden", shape.hidden}});
  require_separate(*out, "y", y);
  return *out;
}

void check_results(const Shape& shape, Device device, const Tensor& y, const Route& route,
                   const std::optional<Tensor>& weights) {
  require_tensor("y", y, device, {{"capacity", route.capacity}, {"hidden", shape.hidden}});
  require_values("y", y);
  if (weights) {
    require_tensor("weights", *weights, device, {{"capacity", route.capacity}});
    if (weights->dtype != y.dtype) require_dtype("weights", *weights, {DType::kFloat32, y.dtype});
  }
}

CombineCall make_combine(const Endpoint& at, const Tensor& y, const Route& route,
                         const std::optional<Tensor>& weights, const Tensor& out) {
  return {at, view_of(at, route), static_cast<int>(route.tokens), Matrix(y), Matrix(weights), Matrix(out)};
}

}  // namespace tokenyard
