#include "core/checks.h"
#include "exchange/local.h"
#include "layer/experts.h"

namespace tokenyard {
namespace {

// The experts write their results over plain dispatched rows, which nobody else has seen.
Tensor run_experts(const Dispatched& got, const Tensor& x, const Experts& weights, Format format,
                   const Context& context) {
  const Tensor out = got.rows.format == Format::kPlain
                         ? got.rows.data
                         : context.allocate({got.route.capacity, x.shape[1]}, x.dtype, x.device);
  return experts(got.rows, weights, got.route.groups, {.out = out, .format = format}, context);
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
  const Format format = first_format(weights, options.format);
  const Dispatched got =
      local.dispatch(format == Format::kPlain ? Values(x) : quantize(x, format, {}, context), topk_ids,
                     topk_weights, {.capacity = options.capacity, .format = format});
  return local.combine(run_experts(got, x, weights, options.format, context), got.route,
                       {got.weights, options.out});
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
  require_supported(x.device);
  check_experts(weights, exchange != nullptr ? std::ssize(exchange->local_experts()) : weights.down.shape[0],
                x, options.format);
  if (options.out) require_output(*options.out, x, {{"tokens", x.shape[0]}, {"hidden", x.shape[1]}});
  if (exchange == nullptr) return local_moe(x, topk_ids, topk_weights, weights, options, given);

  Context context = given;
  if (!context.sms) context.sms = exchange->default_sms();
  const Dispatched got = exchange->dispatch(x, topk_ids, topk_weights,
                                            {.max_tokens = options.max_tokens,
                                             .capacity = options.capacity,
                                             .format = first_format(weights, options.format)},
                                            context);
  return exchange->combine(run_experts(got, x, weights, options.format, context), got.route,
                           {got.weights, options.out}, context);
}

}  // namespace tokenyard
