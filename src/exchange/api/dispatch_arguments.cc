#include "exchange/api/dispatch_arguments.h"

#include <algorithm>

#include "core/checks.h"
#include "exchange/api/output_arguments.h"
#include "exchange/api/routes.h"
#include "formats/values.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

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

}  // namespace

std::int64_t worst_case_rows(const Endpoint& at, std::int64_t max_tokens, std::int64_t align) {
  const std::int64_t rows = at.shape().ranks * max_tokens * at.shape().top_k;
  return (rows + std::min<std::int64_t>(at.layout.partition.most(), rows) * (align - 1)) / align * align;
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

DispatchCall make_dispatch(const Endpoint& at, const Values& x, const Tensor* ids,
                           const std::optional<Tensor>& weights, const DispatchOptions& options,
                           const Route& route) {
  DispatchCall call;
  call.at = at;
  call.route = view_of(at, route);
  if (options.max_tokens) call.route.max_tokens = static_cast<int>(*options.max_tokens);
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
  call.info = {kOutbox, fields.pack(), call.plan ? nullptr : &call.route.header()};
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
  got.route.max_tokens = call.route.max_tokens;
  if (weighted && !options.by_token)
    got.weights = context.allocate({route.capacity}, DType::kFloat32, device);
  call.capacity = static_cast<int>(route.capacity);
  call.rows = Planes(got.rows);
  call.row_weights = Matrix(got.weights);
  return got;
}

}  // namespace tokenyard
