// The backward passes that have an exchange: the whole layer's, and combine's.
#include <utility>

#include "core/checks.h"
#include "core/trace.h"
#include "gemm/common/gradient_passes.h"
#include "layer/backward.h"
#include "layer/between_halves.h"
#include "layer/experts.h"
#include "layer/gathering.h"
#include "layer/kept.h"
#include "layer/overlap.h"
#include "layer/side_calls.h"
#include "layer/steps.h"

namespace tokenyard {
namespace {

// A checked call of moe_backward.
struct LayerBackward {
  const Tensor& grad;
  const Tensor& x;
  const Route& route;
  const Experts& weights;
  const ExpertsOptions& steps;
  const Wanted& wanted;
  const Context& context;

  Gradients on_one_rank(AnyExchange& local) const {
    const std::optional<RowIndices> indices = index_rows(local, x, route, context);
    const auto input = [&](const Values& values) {
      const auto copy = [&, values] { return local.dispatch(values, route, std::nullopt, {}, context).rows; };
      return indices ? RowInput(copy, RowInput::Tokens{values, indices->row_tokens}) : RowInput(copy);
    };
    const Format format = first_format(weights, steps.format);
    RowInput rows = input(format == Format::kPlain ? x : quantize(x, format, {}, context));
    const auto send = [&](Gradients& found) {
      take(found, local.dispatch_backward(found.rows.value_or(Tensor{}), found.weights, route, context));
    };
    return run(input(grad), rows, {send, indices ? std::optional(indices->slot_rows) : std::nullopt},
               context);
  }

  // x travels during the two input gradients, and their sums during the two weight gradients.
  Gradients between_ranks(Exchange& exchange, const std::optional<BackwardSchedule>& schedule) const {
    SideCalls side(exchange, schedule, context);
    RowInput grad_rows(exchange.dispatch(grad, route, std::nullopt, {}, context).rows);
    const Pending<Dispatched> arriving = exchange.start_dispatch(
        x, route, std::nullopt, {.format = first_format(weights, steps.format)}, side.fork());
    std::optional<Values> arrived;
    RowInput rows([&] {
      side.join();
      return arrived ? *arrived : arriving.finish(context).rows;
    });
    std::optional<Pending<DispatchGradients>> returning;
    const auto send = [&](Gradients& of_rows) {
      if (schedule) rows.rows();
      returning = exchange.start_dispatch_backward(of_rows.rows.value_or(Tensor{}), of_rows.weights, route,
                                                   side.fork());
    };
    const auto after_down = [&] {
      if (schedule && !schedule->beside_gate_up) side.join();
    };
    Gradients found;
    const auto finish_dispatch = [&] { rows.rows(); };
    const auto finish_return = [&] {
      side.join();
      if (returning) take(found, returning->finish(context));
    };
    const auto multiply = [&] {
      if (schedule) arrived = arriving.finish(side.fork()).rows;
      Gradients of_rows =
          run(std::move(grad_rows), rows, {.send = send, .after_down = after_down}, side.for_gemms());
      finish_dispatch();  // Every rank has to, whichever gradients it wants.
      return of_rows;
    };
    found = between_halves(multiply, finish_dispatch, finish_return);
    finish_return();
    return found;
  }

 private:
  Gradients run(RowInput grad_rows, RowInput& rows, const ToTokens& to_tokens, const Context& on) const {
    return run_experts_backward(std::move(grad_rows), rows, weights, route.groups, steps, wanted, on,
                                to_tokens);
  }

  static void take(Gradients& found, const DispatchGradients& returned) {
    found.rows = returned.x;
    found.weights = returned.topk_weights;
  }
};

}  // namespace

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
  require_sms(layer.context.sms);
  require_range("the route's tokens", saved.route.tokens, x.shape[0], x.shape[0]);
  if (options.exchange == nullptr)
    require_range("the route's capacity", saved.route.capacity, x.shape[0] * saved.top_k,
                  x.shape[0] * saved.top_k);
  check_groups(saved.route.groups, x.device, saved.route.capacity);
  require_range("the number of the route's groups", saved.route.groups.counts.shape[0], weights.down.shape[0],
                weights.down.shape[0]);
  Wanted for_all_ranks = wanted;
  for_all_ranks.rows = for_all_ranks.weights = true;
  const LayerBackward backward{grad, x, saved.route, weights, steps, for_all_ranks, layer.context};
  if (options.exchange == nullptr) return backward.on_one_rank(layer.exchange());
  return backward.between_ranks(*options.exchange,
                                schedule_layer_backward(x, weights, options, layer.context));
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
