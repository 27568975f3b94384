#include "exchange/api/combine_arguments.h"

#include <utility>

#include "core/checks.h"
#include "exchange/api/routes.h"
#include "formats/compression.h"

namespace tokenyard {
namespace {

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
  // Across hosts they stay at the source, which needs each slot's own row.
  if (at.local() || (at.shape().relayed && !at.shape().invariant)) {
    throw ValueError(
        "topk_weights need an Exchange on one host, or an invariant one. Give them to dispatch, and its "
        "weights to "
        "combine.");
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
  call.info.without_route = SignatureFields{kind, rows.format, rows.y.dtype}.pack();
  return call;
}

}  // namespace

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
  const CallKind kind = options.topk_weights ? CallKind::kSourceWeights : CallKind::kCombine;
  CombineCall call{.at = at,
                   .route = view,
                   .info = {kInbox, SignatureFields{kind, options.format, y.dtype}.pack(), &view.header()},
                   .tokens = static_cast<int>(route.tokens),
                   .capacity = static_cast<int>(route.capacity),
                   .wire_bytes = options.format == Format::kPlain ? hidden * size_of(y.dtype)
                                                                  : compressed_bytes(options.format, hidden),
                   .format = options.format,
                   .vote = options.vote != nullptr && options.vote->own,
                   .y = Matrix(y),
                   .weights = Matrix(options.weights),
                   .source_weights = options.topk_weights.has_value(),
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
