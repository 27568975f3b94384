#include "core/checks.h"
#include "exchange/local.h"
#include "layer/experts.h"

namespace tokenyard {
namespace {

// The experts write their results over the dispatched rows, which nobody else has seen.
Tensor run_experts(const Dispatched& got, const Experts& weights, const Context& context) {
  return experts(got.rows.data, weights, got.route.groups, {.out = got.rows.data}, context);
}

Tensor local_moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Experts& weights,
                 const MoeOptions& options, const Context& context) {
  require_tensor("topk_ids", topk_ids, x.device, {{"tokens", x.shape[0]}, {"top_k"}});
  if (options.max_tokens)
    require_range("the number of tokens in x, which max_tokens bounds,", x.shape[0], 0, *options.max_tokens);
  LocalExchange local({.num_experts = weights.down.shape[0],
                       .top_k = topk_ids.shape[1],
                       .hidden = x.shape[1],
                       .max_tokens = x.shape[0],
                       .device = x.device,
                       .sms = context.sms},
                      context);
  const Dispatched got = local.dispatch(x, topk_ids, topk_weights, {.capacity = options.capacity});
  return local.combine(run_experts(got, weights, context), got.route, {got.weights, options.out});
}

}  // namespace

Tensor moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Experts& weights,
           const MoeOptions& options, const Context& given) {
  // All that the later steps would refuse is refused now, while nothing has been sent.
  Exchange* exchange = options.exchange;
  require_tensor("x", x, exchange != nullptr ? exchange->config().device : x.device,
                 {{"tokens"},
                  {"hidden", exchange != nullptr ? std::optional(exchange->config().hidden) : std::nullopt}});
  require_values("x", x);
  require_supported(x.device, Work::kProducts);
  check_experts(weights, exchange != nullptr ? std::ssize(exchange->local_experts()) : weights.down.shape[0],
                x);
  if (options.out) require_output(*options.out, x, {{"tokens", x.shape[0]}, {"hidden", x.shape[1]}});
  if (exchange == nullptr) return local_moe(x, topk_ids, topk_weights, weights, options, given);

  Context context = given;
  if (!context.sms) context.sms = exchange->default_sms();
  const Dispatched got = exchange->dispatch(
      x, topk_ids, topk_weights, {.max_tokens = options.max_tokens, .capacity = options.capacity}, context);
  return exchange->combine(run_experts(got, weights, context), got.route, {got.weights, options.out},
                           context);
}

}  // namespace tokenyard
