// The exchange of a rank that owns every expert. It needs no set-up: each dispatch's window is scratch memory
// from the caller's allocator, holding a few bytes a slot, and no other call needs one.
#include "exchange/api/combine_arguments.h"
#include "exchange/api/dispatch_arguments.h"
#include "exchange/api/routes.h"
#include "exchange/layout/config.h"
#include "exchange/protocol/backend.h"

namespace tokenyard {
namespace {

class LocalExchange final : public AnyExchange {
 public:
  explicit LocalExchange(const ExchangeConfig& config)
      : device_(config.device),
        at_{.layout = {checked_shape(config, 1), 0}, .local_experts = static_cast<int>(config.num_experts)} {}

  Dispatched dispatch(const Values& given, const Routing& routing, const std::optional<Tensor>& weights,
                      const DispatchOptions& options, const Context& context) override {
    check_dispatch(at_, device_, given, routing, weights, options);
    // There is no outbox to quantise into.
    const bool quantizes = given.format == Format::kPlain && options.format != Format::kPlain;
    const Values x = quantizes ? quantize(given.data, options.format, {options.round_scale}, context) : given;
    const Tensor window = context.allocate({at_.layout.bytes / 4}, DType::kInt32, device_);
    Endpoint at = at_;
    at.window = window.as<std::byte>();

    const auto* ids = std::get_if<Tensor>(&routing);
    Route route =
        ids != nullptr ? allocate_route(at, x.data.shape[0], device_, context) : std::get<Route>(routing);
    if (ids != nullptr) set_capacity(route, ids->elements(), ids->elements());
    const DispatchOptions packed{
        .format = x.format, .column_scales = options.column_scales, .skip_bad_ids = options.skip_bad_ids};
    DispatchCall call = make_dispatch(at, x, ids, weights, packed, route);
    Dispatched got = allocate_rows(call, route, weights.has_value(), packed, context);
    const auto steps = make_steps(device_, context, no_interrupt_);
    DeviceErrors on_cpu;
    call.errors = device_.is_cuda() ? device_errors(device_) : &on_cpu;
    steps->send(call);
    throw_found(on_cpu);
    steps->meet(call);
    steps->receive(call);
    return got;
  }

  Tensor combine(const Tensor& y, const Route& route, const CombineOptions& options,
                 const Context& context) override {
    check_combine(at_, device_, y, route, options);
    CombineCall call = make_combine(at_, y, route, options);
    Tensor out = allocate_out(call, options.out, route, context);
    make_steps(device_, context, no_interrupt_)->receive(call);
    return out;
  }

  DispatchGradients dispatch_backward(const Tensor& grad_rows, const std::optional<Tensor>& grad_weights,
                                      const Route& route, const Context& context) override {
    ReturnCall call = make_return(at_, device_, grad_rows, grad_weights, route);
    DispatchGradients gradients = allocate_gradients(call, route, context);
    make_steps(device_, context, no_interrupt_)->receive(call);
    return gradients;
  }

  Route restore_route(const Tensor& plan, std::int64_t tokens, std::int64_t capacity) const override {
    return route_over(at_, device_, plan, tokens, capacity);
  }

  std::optional<int> default_sms() const override { return std::nullopt; }

 private:
  Device device_;
  Endpoint at_;
  Interrupt no_interrupt_;
};

}  // namespace

std::unique_ptr<AnyExchange> local_exchange(const ExchangeConfig& config) {
  return std::make_unique<LocalExchange>(config);
}

}  // namespace tokenyard
