#include "exchange/api/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "core/checks.h"
#include "exchange/api/output_arguments.h"
#include "formats/compression.h"
#include "formats/values.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

RouteView view_of(const Endpoint& at, const Route& route) {
  RouteView view(at.shape(), at.groups(), static_cast<int>(route.tokens));
  view.attach(route.plan.as<std::int32_t>());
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

void check_tokens(const Shape& shape, Device device, const Values& x, const Dim& tokens,
                  const DispatchOptions& options) {
  if (x.format == Format::kPlain) {
    require_tensor("x", x.data, device, {tokens, {"hidden", shape.hidden}});
    require_values("x", x.data);
    require_row_format(options.format, "hidden", shape.hidden);
    return require_round_scale(options.format, options.round_scale);
  }
  require_row_format(x.format, "hidden", shape.hidden);
  require_quantized("x", x, device, tokens, shape.hidden);
  if ((options.format != Format::kPlain && options.format != x.format) || options.round_scale) {
    throw ValueError(text("x is already ", to_string(x.format),
                          " and travels as it is, so it takes no other format and no round_scale."));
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
  if (options.group_stride) {
    if (options.align != 1 || options.capacity)
      throw ValueError("group_stride fixes align and capacity, so give it without them.");
    const std::int64_t spare = kMaxRows - worst_case_rows(at, most, 1);
    require_range("group_stride", *options.group_stride, 1, spare / at.layout.most_groups);
  }
  require_range("align", options.align, 1, kMaxRows);
  require_range("the most rows on one rank, with this align,", worst_case_rows(at, most, options.align), 0,
                kMaxRows);
}

bool same_view(const Tensor& a, const Tensor& b) {
  const auto same_steps = [&](int dim) { return a.shape[dim] <= 1 || a.strides[dim] == b.strides[dim]; };
  return a.data == b.data && same_steps(0) && same_steps(1);
}

void check_biases(const Tensor& y, const Route& route, const CombineOptions& options) {
  require_range("the number of tensors in bias", std::ssize(options.bias), 0, kMaxBiases);
  for (const Tensor& bias : options.bias) {
    require_tensor("bias", bias, y.device, {{"tokens", route.tokens}, {"hidden", y.shape[1]}});
    require_dtype("bias", bias, {y.dtype});
    if (options.out && !same_view(*options.out, bias))
      require_separate(*options.out, "a bias that is not the same view", bias);
  }
}

void check_topk_weights(const Endpoint& at, Device device, const Route& route,
                        const CombineOptions& options) {
  if (!options.topk_weights) {
    if (options.topk_ids) throw ValueError("topk_ids only masks topk_weights, so give it with them.");
    return;
  }
  if (options.weights) throw ValueError("weights and topk_weights are both given, but combine takes one.");
  if (at.local() || at.shape().relayed) {
    throw ValueError(
        "topk_weights need an Exchange on one host. Give them to dispatch, and its weights to combine.");
  }
  const std::initializer_list<Dim> slots{{"tokens", route.tokens}, {"top_k", at.shape().top_k}};
  require_tensor("topk_weights", *options.topk_weights, device, slots);
  require_dtype("topk_weights", *options.topk_weights, {DType::kFloat32});
  if (!options.topk_ids) return;
  require_tensor("topk_ids", *options.topk_ids, device, slots);
  require_dtype("topk_ids", *options.topk_ids, {DType::kInt32, DType::kInt64});
}

ReturnCall with_values(const CombineCall& rows, const std::optional<Tensor>& values) {
  ReturnCall call{rows, ReturnLayout(rows.at.layout), Matrix(values), {}, values && values->ndim == 2};
  const CallKind kind = call.summed ? CallKind::kShares : CallKind::kReturn;
  call.intent.without_route = SignatureFields{kind, rows.format, rows.y.dtype}.pack();
  return call;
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
  require_range("in_flight", config.in_flight, 1, kMaxInFlight);
  require_sms(config.sms);
  require_supported(config.device);
  return {ranks,
          static_cast<int>(config.num_experts),
          static_cast<int>(config.top_k),
          static_cast<int>(config.hidden),
          static_cast<int>(config.max_tokens),
          static_cast<int>(config.in_flight),
          config.invariant};
}

GpuLink link_of(const ExchangeConfig& config) {
  // NVSHMEM allocates only with all the ranks that it started with.
  if (!config.excluded.empty()) return GpuLink::kNccl;
  const char* chosen = std::getenv("TOKENYARD_LINK");
  if (config.link || chosen == nullptr) return config.link.value_or(GpuLink::kNccl);
  const std::string_view name = chosen;
  if (name == "nccl" || name == "nvshmem") return name == "nccl" ? GpuLink::kNccl : GpuLink::kNvshmem;
  throw ValueError(text("TOKENYARD_LINK is '", name, "', but must be 'nccl' or 'nvshmem'."));
}

WindowLayout layout_for(const Shape& shape, Device device) {
  // Only in very narrow rows do the scales make another format larger than the widest plain one.
  const DType widest = device.is_cuda() ? DType::kBFloat16 : DType::kFloat32;
  int row_bytes = compressed_bytes(Format::kLogfmt, shape.hidden);
  for (const Format format : {Format::kPlain, Format::kFp8, Format::kMxfp8, Format::kMxfp4, Format::kNvfp4}) {
    row_bytes = std::max(row_bytes, outbox_offset(RowShape(format, widest, shape.hidden), kPlanes));
  }
  return {shape, row_bytes};
}

std::int64_t worst_case_rows(const Endpoint& at, std::int64_t max_tokens, std::int64_t align) {
  const std::int64_t rows = at.shape().ranks * max_tokens * at.shape().top_k;
  return (rows + std::min<std::int64_t>(at.layout.placement.most(), rows) * (align - 1)) / align * align;
}

void check_dispatch(const Endpoint& at, Device device, const Values& x, const Routing& routing,
                    const std::optional<Tensor>& weights, const DispatchOptions& options) {
  const auto* earlier = std::get_if<Route>(&routing);
  if (earlier != nullptr) check_route(at, device, earlier->plan, earlier->tokens, earlier->capacity);
  check_tokens(at.shape(), device, x,
               earlier != nullptr ? Dim{"the route's tokens", earlier->tokens} : Dim{"tokens"}, options);
  const std::initializer_list<Dim> slots{{"tokens", x.data.shape[0]}, {"top_k", at.shape().top_k}};
  if (earlier == nullptr) {
    require_tensor("topk_ids", std::get<Tensor>(routing), device, slots);
    require_dtype("topk_ids", std::get<Tensor>(routing), {DType::kInt32, DType::kInt64});
    check_options(at, x.data.shape[0], options);
  } else if (options.align != 1 || options.max_tokens || options.capacity || options.group_stride) {
    throw ValueError("route fixes align, max_tokens, capacity and group_stride, so give it without them.");
  }
  check_outputs(at, device, x.format != Format::kPlain ? x.format : options.format, routing, options);
  if (!weights) return;
  require_tensor("topk_weights", *weights, device, slots);
  if (x.format != Format::kPlain)
    return require_dtype("topk_weights", *weights, {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  if (weights->dtype != x.data.dtype)
    require_dtype("topk_weights", *weights, {DType::kFloat32, x.data.dtype});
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
  route.remote_tokens = route.plan.slice(0, RouteView::kRemoteVisits, 1);
  route.tokens = tokens;
  route.capacity = capacity;
  return route;
}

void set_capacity(Route& route, std::int64_t capacity, std::int64_t expected_total) {
  route.capacity = capacity;
  const std::int64_t groups = std::max<std::int64_t>(route.groups.counts.shape[0], 1);
  route.groups.expected_rows =
      std::max<std::int64_t>(ceil_div(std::min(capacity, expected_total), groups), 1);
}

DispatchCall make_dispatch(const Endpoint& at, const Values& x, const Tensor* ids,
                           const std::optional<Tensor>& weights, const DispatchOptions& options,
                           const Route& route) {
  DispatchCall call;
  call.at = at;
  call.route = view_of(at, route);
  call.plan = ids != nullptr;
  call.vote = options.vote != nullptr && options.vote->own;
  call.tokens = static_cast<int>(x.data.shape[0]);
  call.packing = {static_cast<int>(options.align), static_cast<int>(options.group_stride.value_or(0))};
  const Format format = x.format != Format::kPlain ? x.format : options.format;
  call.shape = RowShape(format, x.data.dtype, at.shape().hidden);
  call.x = Planes(x);
  for (int plane = 0; plane < kPlanes; ++plane) call.wire_bytes += call.shape.bytes(plane);
  const CallKind kind = !call.plan ? CallKind::kAlongRoute
                        : at.by_id ? CallKind::kDispatch
                                   : CallKind::kToRanks;
  const SignatureFields fields{kind, format, format == Format::kPlain ? x.data.dtype : DType{}};
  call.intent = {kOutbox, fields.pack(), call.plan ? nullptr : &call.route.header()};
  if (call.plan) call.ids = Matrix(*ids);
  call.weights = Matrix(weights);
  call.skips_bad_ids = options.skip_bad_ids;
  set_outputs(call, options);
  if (x.format != Format::kPlain || options.format == Format::kPlain) return call;

  call.quantize = {options.format, options.round_scale, at.shape().hidden, Matrix(x.data), {}, {}};
  for (int plane = 0; plane < kPlanes; ++plane) {
    const Row first = call.outbox_row(at.own(), 0, plane);
    Matrix& to = call.quantize.to.of[plane];
    to.data = first.data;
    to.row_step = at.layout.row_bytes;
    to.column_step = first.step;
  }
  return call;
}

Dispatched allocate_rows(DispatchCall& call, const Route& route, bool weighted,
                         const DispatchOptions& options, const Context& context) {
  const Device device = route.plan.device;
  const Format scaled = options.outputs.exponents ? Format::kPlain : options.format;
  Dispatched got{
      allocate_values(scaled, call.shape, route.capacity, options.column_scales, device, context), {}, route};
  got.rows.format = options.format;
  if (weighted && !options.by_token)
    got.weights = context.allocate({route.capacity}, DType::kFloat32, device);
  call.capacity = static_cast<int>(route.capacity);
  call.rows = Planes(got.rows);
  call.row_weights = Matrix(got.weights);
  return got;
}

void check_combine(const Endpoint& at, Device device, const Tensor& y, const Route& route,
                   const CombineOptions& options) {
  const Shape& shape = at.shape();
  check_route(at, device, route.plan, route.tokens, route.capacity);
  require_tensor("y", y, device, {{"capacity", route.capacity}, {"hidden", shape.hidden}});
  require_values("y", y);
  if (const auto& weights = options.weights) {
    require_tensor("weights", *weights, device, {{"capacity", route.capacity}});
    if (weights->dtype != y.dtype) require_dtype("weights", *weights, {DType::kFloat32, y.dtype});
  }
  if (options.out) {
    require_output(*options.out, y, {{"tokens", route.tokens}, {"hidden", shape.hidden}});
    require_separate(*options.out, "y", y);
  }
  check_biases(y, route, options);
  check_topk_weights(at, device, route, options);
  if (options.format != Format::kPlain && options.format != Format::kFp8 &&
      options.format != Format::kLogfmt) {
    throw ValueError(
        text("format is ", to_string(options.format), ", but combine takes None, 'fp8' or 'logfmt'."));
  }
}

CombineCall make_combine(const Endpoint& at, const Tensor& y, const Route& route,
                         const CombineOptions& options) {
  const RouteView view = view_of(at, route);
  const int hidden = at.shape().hidden;
  const CallKind kind = options.topk_weights ? CallKind::kWeighed : CallKind::kCombine;
  CombineCall call{.at = at,
                   .route = view,
                   .intent = {kInbox, SignatureFields{kind, options.format, y.dtype}.pack(), &view.header()},
                   .tokens = static_cast<int>(route.tokens),
                   .wire_bytes = options.format == Format::kPlain ? hidden * size_of(y.dtype)
                                                                  : compressed_bytes(options.format, hidden),
                   .format = options.format,
                   .vote = options.vote != nullptr && options.vote->own,
                   .y = Matrix(y),
                   .weights = Matrix(options.weights),
                   .weighed = options.topk_weights.has_value(),
                   .topk_weights = Matrix(options.topk_weights),
                   .topk_ids = Matrix(options.topk_ids)};
  for (const Tensor& bias : options.bias) call.bias[call.biases++] = Matrix(bias);
  return call;
}

std::vector<Tensor> allocate_biases(CombineCall& call, const CombineOptions& options,
                                    const Context& context) {
  std::vector<Tensor> copies;
  for (int index = 0; index < call.biases; ++index) {
    const Tensor& given = options.bias[index];
    if (options.out && same_view(*options.out, given)) continue;
    copies.push_back(context.allocate({given.shape[0], given.shape[1]}, given.dtype, given.device));
    call.given_bias[index] = std::exchange(call.bias[index], Matrix(copies.back()));
  }
  return copies;
}

Tensor allocate_out(CombineCall& call, const std::optional<Tensor>& out, const Route& route,
                    const Context& context) {
  Tensor result =
      out ? *out : context.allocate({route.tokens, call.at.shape().hidden}, call.y.dtype, route.plan.device);
  call.out = Matrix(result);
  return result;
}

ReturnCall make_return(const Endpoint& at, Device device, const Tensor& grad_rows,
                       const std::optional<Tensor>& grad_weights, const Route& route) {
  check_route(at, device, route.plan, route.tokens, route.capacity);
  require_tensor("grad_rows", grad_rows, device,
                 {{"capacity", route.capacity}, {"hidden", at.shape().hidden}});
  require_values("grad_rows", grad_rows);
  if (grad_weights) {
    require_tensor("grad_weights", *grad_weights, device, {{"capacity", route.capacity}});
    require_dtype("grad_weights", *grad_weights, {DType::kFloat32});
  }
  return with_values(make_combine(at, grad_rows, route, {}), grad_weights);
}

ReturnCall make_return(const Endpoint& at, Device device, const Tensor& y, const Tensor& values,
                       const Route& route, const CombineOptions& options) {
  if (options.topk_weights) throw ValueError("A combine with values takes weights, but not topk_weights.");
  check_combine(at, device, y, route, options);
  if (values.ndim == 2 && !at.shape().invariant) {
    require_tensor("values", values, device, {{"capacity", route.capacity}, {"top_k", at.shape().top_k}});
  } else {
    require_tensor("values", values, device, {{"capacity", route.capacity}});
  }
  require_dtype("values", values, {DType::kFloat32});
  return with_values(make_combine(at, y, route, options), values);
}

DispatchGradients allocate_gradients(ReturnCall& call, const Route& route, const Context& context,
                                     const std::optional<Tensor>& out) {
  DispatchGradients gradients{
      allocate_out(call, out, route, context),
      context.allocate({route.tokens, call.at.shape().top_k}, DType::kFloat32, route.plan.device)};
  call.slot_values = Matrix(gradients.topk_weights);
  return gradients;
}

}  // namespace tokenyard
