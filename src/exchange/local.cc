#include "exchange/local.h"

#include "exchange/arguments.h"

namespace tokenyard {

LocalExchange::LocalExchange(const ExchangeConfig& config, const Context& context)
    : context_(context),
      device_(config.device),
      at_{.layout = {checked_shape(config, 1), 0}},
      steps_(make_steps(device_, context, no_interrupt_)) {}

Dispatched LocalExchange::dispatch(const Values& x, const Tensor& topk_ids, const Tensor& topk_weights,
                                   const DispatchOptions& options) {
  check_dispatch(at_, device_, x, topk_ids, topk_weights, options);
  window_ = context_.allocate({at_.layout.bytes / 4}, DType::kInt32, device_);
  at_.window = window_.as<std::byte>();
  Route route = allocate_route(at_, x.data.shape[0], device_, context_);
  set_capacity(route, topk_ids.elements(), topk_ids.elements());
  DispatchCall call = make_dispatch(at_, x, &topk_ids, topk_weights, options, route);
  Dispatched got = allocate_rows(call, route, true, options, context_);
  steps_->send(call);
  steps_->meet(call);
  steps_->receive(call);
  return got;
}

Tensor LocalExchange::combine(const Tensor& y, const Route& route, const CombineOptions& options) {
  CombineCall call = make_combine(at_, y, route, options);
  Tensor out = allocate_out(call, options.out, route, context_);
  steps_->receive(call);
  return out;
}

}  // namespace tokenyard
