#include "exchange/local.h"

#include "exchange/arguments.h"

namespace tokenyard {

LocalExchange::LocalExchange(const ExchangeConfig& config, const Context& context)
    : context_(context),
      device_(config.device),
      at_{.layout = layout_for(checked_shape(config, 1), device_)},
      steps_(make_steps(device_, context, no_interrupt_)) {}

Dispatched LocalExchange::dispatch(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                                   const DispatchOptions& options) {
  check_tokens(at_.shape(), device_, x, &topk_ids, topk_weights);
  check_options(at_, x.shape[0], options);
  window_ = context_.allocate({at_.layout.bytes / 4}, DType::kInt32, device_);
  at_.window = window_.as<std::byte>();
  Route route = allocate_route(at_, x.shape[0], device_, context_);
  set_capacity(route, topk_ids.elements(), topk_ids.elements());
  DispatchCall call = make_dispatch(at_, x, &topk_ids, topk_weights, route);
  Dispatched got = allocate_rows(call, route, true, context_);
  steps_->send(call);
  steps_->meet(call);
  steps_->receive(call);
  return got;
}

Tensor LocalExchange::combine(const Tensor& y, const Route& route, const CombineOptions& options) {
  Tensor out = combine_output(at_.shape(), y, route.tokens, options.out, context_);
  steps_->receive(make_combine(at_, y, route, options.weights, out));
  return out;
}

}  // namespace tokenyard
