#include "layer/gathering.h"

#include <algorithm>

#include "core/trace.h"
#include "gemm/common/device_info.h"
#include "layer/cuda/local_route.h"
#include "layer/experts.h"
#include "layer/steps.h"
#include "tokenyard/limits.h"
#include "tokenyard/plan_layout.h"

namespace tokenyard {
namespace {

std::int64_t top_k_of(const Route& route) { return route.tokens > 0 ? route.capacity / route.tokens : 1; }

void check_local_route(const AnyExchange& local, const Tensor& x, const Route& route) {
  const std::int64_t top_k = top_k_of(route);
  require_range("the route's tokens", route.tokens, x.shape[0], x.shape[0]);
  require_range("the route's capacity", route.capacity, x.shape[0] * top_k, x.shape[0] * top_k);
  local.restore_route(route.plan, route.tokens, route.capacity);
}

// Returns false, having launched nothing, if the first GEMM's kernel does not gather. `rows` has their shape.
bool run_gathering(const AnyExchange& local, const Tensor& x, const Route& route, const Tensor& rows,
                   const Experts& weights, const ExpertsOptions& options, const Tensor& out,
                   const Context& context) {
  if (first_format(weights, options.format) != Format::kPlain) return false;
  const Launcher launcher(context);
  ExpertGemms gemms(rows, weights, route.groups, options, out, launcher);
  if (!gemms.gather_from(x)) return false;
  const std::optional<RowIndices> indices = index_rows(local, x, route, context);
  if (!indices) return false;
  gemms.first.gathered = {x, indices->row_tokens};
  gemms.run();
  return true;
}

}  // namespace

std::optional<RowIndices> index_rows(const AnyExchange& local, const Tensor& x, const Route& route,
                                     [[maybe_unused]] const Context& context) {
  check_local_route(local, x, route);
#ifdef TOKENYARD_CUDA
  if (route.tokens > 0 && supported_device_info(x.device, context.sms).is_hopper())
    return gpu::index_rows(route, context);
#endif
  return std::nullopt;
}

Dispatched local_route(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                       std::int64_t num_experts, const Context& context) {
  const Traced range("tokenyard local_route");
  require_tensor("x", x, x.device, {{"tokens"}, {"hidden"}});
  require_tensor("topk_ids", topk_ids, x.device, {{"tokens", x.shape[0]}, {"top_k"}});
  const std::int64_t tokens = x.shape[0], top_k = topk_ids.shape[1];
  const Tensor narrow = x.slice(1, 0, std::min<std::int64_t>(x.shape[1], 8));
  const auto local = local_exchange({.num_experts = num_experts,
                                     .top_k = top_k,
                                     .hidden = narrow.shape[1],
                                     .max_tokens = tokens,
                                     .device = x.device,
                                     .sms = context.sms});
#ifdef TOKENYARD_CUDA
  if (x.device.is_cuda() && tokens > 0 && num_experts <= gpu::kMaxPlannedExperts) {
    require_dtype("topk_ids", topk_ids, {DType::kInt32, DType::kInt64});
    require_tensor("topk_weights", topk_weights, x.device, {{"tokens", tokens}, {"top_k", top_k}});
    if (topk_weights.dtype != x.dtype)
      require_dtype("topk_weights", topk_weights, {DType::kFloat32, x.dtype});
    const auto count = static_cast<int>(tokens);
    const PlanLayout layout(1, static_cast<int>(num_experts), static_cast<int>(top_k), count, false, count);
    Route route = local->restore_route(context.allocate({layout.words}, DType::kInt32, x.device), tokens,
                                       tokens * top_k);
    route.groups.expected_rows = ceil_div(route.capacity, num_experts);
    const Tensor weights = context.allocate({route.capacity}, DType::kFloat32, x.device);
    gpu::plan_rows(topk_ids, topk_weights, route, weights, context);
    return {.weights = weights, .route = route};
  }
#endif
  // Dispatching a few columns makes it too.
  Dispatched got = local->dispatch(narrow, topk_ids, topk_weights, {}, context);
  got.rows = {};
  return got;
}

Tensor experts_of_tokens(const Tensor& x, const Route& route, const Experts& weights,
                         const ExpertsOptions& options, const Context& context) {
  const Traced range("tokenyard experts");
  const MoeOptions alone{.format = options.format};
  check_tokens(x, weights, alone);
  const Layer layer(x, top_k_of(route), weights, alone, context);
  check_local_route(layer.exchange(), x, route);
  Tensor rows = x;
  rows.shape[0] = route.capacity;
  check_experts(rows, weights, route.groups, options, context);
  ExpertsOptions steps = options;
  steps.out = gemm_output(rows, {"hidden", x.shape[1]}, options.out, context);
  if (run_gathering(layer.exchange(), x, route, rows, weights, options, *steps.out, context))
    return *steps.out;
  const DispatchOptions sending{.format = first_format(weights, options.format)};
  return experts(layer.exchange().dispatch(x, route, std::nullopt, sending, context).rows, weights,
                 route.groups, steps, context);
}

Tensor gathering_moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                     const Experts& weights, const MoeOptions& options, const std::vector<Tensor>& bias,
                     const Context& context) {
  const std::int64_t top_k = topk_ids.shape[1];
  const Layer layer(x, top_k, weights, options, context);
  Dispatched got = local_route(x, topk_ids, topk_weights, weights.down.shape[0], context);
  Groups& groups = got.route.groups;
  if (options.invariant) groups.expected_rows = std::max(groups.expected_rows, kLeastInvariantRows);
  ExpertsOptions steps{.format = options.format};
  if (saves_preactivation(weights, options.format))
    steps.preactivation =
        context.allocate({got.route.capacity, Stacks(weights).preactivation_width()}, x.dtype, x.device);
  CombineOptions summing{.out = options.out, .bias = bias};
  (weighs_in_experts(x.dtype) ? steps.weights : summing.weights) = got.weights;
  *options.saved = {got.route, got.weights.value_or(Tensor{}), steps.preactivation, top_k};
  return layer.exchange().combine(experts_of_tokens(x, got.route, weights, steps, context), got.route,
                                  summing, context);
}

}  // namespace tokenyard
