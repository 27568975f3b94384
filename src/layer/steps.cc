#include "layer/steps.h"

#include <utility>

#include "core/checks.h"
#include "layer/experts.h"

namespace tokenyard {

Layer::Layer(const Tensor& x, std::int64_t top_k, const Experts& weights, const MoeOptions& options,
             Context given)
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

bool saves_preactivation(const Experts& weights, Format format) {
  return format == Format::kFp8 || first_format(weights, format) == Format::kPlain;
}

}  // namespace tokenyard
