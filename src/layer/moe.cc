// What joins the exchange to the experts: the whole layer.
#include <algorithm>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/api/pipelined_round.h"
#include "gemm/common/device_info.h"
#include "gemm/select.h"
#include "layer/between_halves.h"
#include "layer/experts.h"
#include "layer/gathering.h"
#include "layer/local_moe.h"
#include "layer/overlap.h"
#include "layer/steps.h"

namespace tokenyard {
namespace {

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
  if (options.exchange == nullptr && options.saved != nullptr)
    return gathering_moe(x, topk_ids, topk_weights, weights, options, first_terms(x, options, context),
                         context);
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
  const auto receive = [&]() -> std::optional<Dispatched> {
    if (pipeline) return pipeline->receive();
    if (pending) return pending->finish(layer.context);
    return std::nullopt;
  };
  const std::vector<Tensor> terms = between_halves(
      [&] { return first_terms(x, options, pipeline ? pipeline->beside_send() : layer.context); }, receive);
  const Dispatched got = [&] {
    if (auto received = receive()) return *std::move(received);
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
    if (saves_preactivation(weights, options.format))
      steps.preactivation = allocate(Stacks(weights).preactivation_width());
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

}  // namespace tokenyard
