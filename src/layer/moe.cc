// What joins the exchange to the experts: the whole layer both ways, and combine's backward.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/api/pipelined_round.h"
#include "gemm/common/device_info.h"
#include "gemm/common/gradient_passes.h"
#include "gemm/select.h"
#include "layer/experts.h"
#include "layer/kept.h"
#include "layer/local_moe.h"
#include "layer/overlap.h"
#include "tokenyard/backward.h"

namespace tokenyard {
namespace {

// The caller's exchange or a local one, and the context for all of a layer's steps.
class Layer {
 public:
  Layer(const Tensor& x, std::int64_t top_k, const Experts& weights, const MoeOptions& options, Context given)
      : context(std::move(given)), exchange_(options.exchange) {
    if (exchange_ == nullptr) {
      local_ = local_exchange({.num_experts = weights.down.shape[0],
                               .top_k = top_k,
                               .hidden = x.shape[1],
                               .max_tokens = x.shape[0],
                               .device = x.device,
                               .sms = context.sms});
      exchange_ = local_.get();
    }
    if (context.sms || options.exchange == nullptr) return;
    // GEMMs wait for no peer, so they need not keep to this rank's share of a GPU that several ranks use. It
    // is faster for each rank's to take the whole GPU in turn.
    context.sms = x.device.is_cuda() ? options.exchange->config().sms : exchange_->default_sms();
  }

  AnyExchange& exchange() const { return *exchange_; }

  Context context;

 private:
  AnyExchange* exchange_;
  std::unique_ptr<AnyExchange> local_;
};

void check_tokens(const Tensor& x, const Experts& weights, const MoeOptions& options) {
  const Exchange* exchange = options.exchange;
  require_tensor("x", x, exchange != nullptr ? exchange->config().device : x.device,
                 {{"tokens"},
                  {"hidden", exchange != nullptr ? std::optional(exchange->config().hidden) : std::nullopt}});
  require_values("x", x);
  require_supported(x.device);
  check_stacks(weights, exchange != nullptr ? std::ssize(exchange->local_experts()) : weights.down.shape[0],
               x, options.format);
}

// What the result's sum starts from.
std::vector<Tensor> first_terms(const Tensor& x, const MoeOptions& options, const Context& context) {
  std::vector<Tensor> terms;
  if (options.bias) terms.push_back(*options.bias);
  if (options.shared == nullptr) return terms;
  terms.push_back(context.allocate({x.shape[0], x.shape[1]}, x.dtype, x.device));
  run_experts(x, *options.shared, whole_span(x.device), {.format = options.format}, terms.back(), context);
  return terms;
}

}  // namespace

void check_moe(const Tensor& x, const Tensor& topk_ids, const Experts& weights, const MoeOptions& options) {
  check_tokens(x, weights, options);
  if (options.out) require_output(*options.out, x, {{"tokens", x.shape[0]}, {"hidden", x.shape[1]}});
  if (options.bias) {
    require_tensor("bias", *options.bias, x.device, {{"tokens", x.shape[0]}, {"hidden", x.shape[1]}});
    require_dtype("bias", *options.bias, {x.dtype});
    if (options.out) require_separate(*options.out, "bias", *options.bias);
  }
  check_shared_expert(options.shared, x, options.format);
  if (options.saved != nullptr) require_named_activation(weights);
  if (options.exchange != nullptr) {
    if (!options.invariant || options.exchange->config().invariant) return;
    throw ValueError("invariant is set, but the exchange is not. Make the Exchange with invariant=True.");
  }
  require_tensor("topk_ids", topk_ids, x.device, {{"tokens", x.shape[0]}, {"top_k"}});
  if (options.max_tokens)
    require_range("the number of tokens in x, which max_tokens bounds,", x.shape[0], 0, *options.max_tokens);
}

Tensor moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Experts& weights,
           const MoeOptions& options, const Context& context) {
  const Traced range("tokenyard moe");
  check_moe(x, topk_ids, weights, options);
#ifdef TOKENYARD_CUDA
  const LayerProblem problem{.x = x,
                             .topk_ids = topk_ids,
                             .topk_weights = topk_weights,
                             .experts = weights,
                             .format = options.format,
                             .has_exchange = options.exchange != nullptr,
                             .has_capacity = options.capacity.has_value(),
                             .saves_for_backward = options.saved != nullptr,
                             .invariant = options.invariant};
  const KernelPlan plan = select_kernel(problem, supported_device_info(x.device, context.sms));
  if (plan.without_exchange)
    return local_moe(problem, plan, first_terms(x, options, context), options.out, context);
#endif
  const Layer layer(x, topk_ids.shape[1], weights, options, context);
  const DispatchOptions sending{.max_tokens = options.exchange != nullptr ? options.max_tokens : std::nullopt,
                                .capacity = options.capacity,
                                .format = first_format(weights, options.format)};
  const std::optional<Schedule> schedule = schedule_layer(x, weights, options, layer.context);
  std::optional<PipelinedRound> pipeline;
  std::optional<Pending<Dispatched>> pending;
  if (options.exchange != nullptr && schedule) {
    pipeline.emplace(*options.exchange, *schedule, x, topk_ids, topk_weights, sending, layer.context);
  } else if (options.exchange != nullptr && options.shared != nullptr) {
    pending = options.exchange->start_dispatch(x, topk_ids, topk_weights, sending, layer.context);
  }
  const std::vector<Tensor> terms =
      first_terms(x, options, pipeline ? pipeline->beside_send() : layer.context);
  const Dispatched got = [&] {
    if (pipeline) return pipeline->receive();
    if (pending) return pending->finish(layer.context);
    const auto prefetch = prefetch_beside_dispatch(x, weights, options, layer.context);
    return layer.exchange().dispatch(x, topk_ids, topk_weights, sending, layer.context);
  }();
  const auto allocate = [&](std::int64_t width) {
    return context.allocate({got.route.capacity, width}, x.dtype, x.device);
  };
  // The experts write their results over plain dispatched rows, which nobody else has seen.
  const bool plain = got.rows.format == Format::kPlain;
  ExpertsOptions steps{.out = plain ? got.rows.data : allocate(x.shape[1]), .format = options.format};
  CombineOptions summing{.out = options.out, .bias = terms};
  (weighs_in_experts(x.dtype) ? steps.weights : summing.weights) = got.weights;
  if (options.saved != nullptr) {
    if (plain) steps.preactivation = allocate(Stacks(weights).preactivation_width());
    *options.saved = {got.route, got.weights.value_or(Tensor{}), steps.preactivation, topk_ids.shape[1]};
  }
  Groups groups = got.route.groups;
  if (options.invariant) groups.expected_rows = std::max(groups.expected_rows, kLeastInvariantRows);
  if (pipeline) {
    return pipeline->combine(*steps.out, summing, [&](int first, int count, const Context& beside) {
      experts(got.rows, some_experts(weights, first, count), some_groups(groups, first, count), steps,
              beside);
    });
  }
  return layer.exchange().combine(experts(got.rows, weights, groups, steps, layer.context), got.route,
                                  summing, layer.context);
}

Gradients moe_backward(const Tensor& grad, const Tensor& x, const MoeSaved& saved, const Experts& weights,
                       const MoeOptions& options, const Wanted& wanted, const Context& context) {
  const Traced range("tokenyard moe backward");
  // As in moe, all is checked while nothing has been sent.
  check_tokens(x, weights, options);
  require_named_activation(weights);
  require_tensor("grad", grad, x.device, {{"tokens", x.shape[0]}, {"hidden", x.shape[1]}});
  require_dtype("grad", grad, {x.dtype});
  const ExpertsOptions steps{
      .weights = saved.weights, .format = options.format, .preactivation = saved.preactivation};
  check_row_options(weights, steps, saved.route.capacity, x.dtype, x.device);
  check_kept(wanted, weights, options.format);

  const Layer layer(x, saved.top_k, weights, options, context);
  const auto send = [&](const Tensor& values, Format format) {
    return layer.exchange()
        .dispatch(values, saved.route, std::nullopt, {.format = format}, layer.context)
        .rows;
  };
  Wanted for_all_ranks = wanted;
  for_all_ranks.rows = for_all_ranks.weights = true;
  Gradients found = [&] {
    const Values grad_rows = send(grad, Format::kPlain);
    const Values rows = send(x, first_format(weights, options.format));
    return experts_backward(grad_rows.data, rows, weights, saved.route.groups, steps, for_all_ranks,
                            layer.context);
  }();
  const DispatchGradients returned = layer.exchange().dispatch_backward(
      found.rows.value_or(Tensor{}), found.weights, saved.route, layer.context);
  found.rows = returned.x;
  found.weights = returned.topk_weights;
  return found;
}

Gradients combine_backward(AnyExchange& exchange, const Tensor& grad, const Route& route,
                           const std::optional<Tensor>& weights, const std::optional<Tensor>& y,
                           const Context& given) {
  const Traced range("tokenyard combine backward");
  if (weights) {
    require_tensor("weights", *weights, grad.device, {{"capacity", route.capacity}});
    if (weights->dtype != grad.dtype) require_dtype("weights", *weights, {DType::kFloat32, grad.dtype});
  }
  if (y) {
    require_tensor("y", *y, grad.device, {{"capacity", route.capacity}, {"hidden", grad.shape[1]}});
    require_dtype("y", *y, {grad.dtype});
  }
  Context context = given;
  if (!context.sms) context.sms = exchange.default_sms();
  Gradients found{.rows = exchange.dispatch(grad, route, std::nullopt, {}, context).rows.data};
  if (y) found.weights = context.allocate({route.capacity}, DType::kFloat32, grad.device);
  if (!weights && !y) return found;
  make_passes(route.groups, route.capacity, context)
      ->dot_rows({.width = static_cast<int>(grad.shape[1]),
                  .a = Matrix(found.rows),
                  .b = Matrix(y),
                  .scales = Matrix(weights),
                  .dots = Matrix(found.weights)});
  return found;
}

}  // namespace tokenyard
