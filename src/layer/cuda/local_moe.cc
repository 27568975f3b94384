#include "layer/local_moe.h"

#include <algorithm>

#include "formats/values.h"
#include "layer/cuda/sort_rows.h"
#include "layer/cuda/sum_slots.h"
#include "layer/experts.h"
#include "layer/few_tokens.h"

namespace tokenyard {
namespace {

// Fills `results` with the slots' rows, sorted by expert, and returns each slot's position among them.
Tensor run_sorted_experts(const LayerProblem& layer, const Tensor& results, const gpu::Queue& queue,
                          const Context& context) {
  const Tensor& x = layer.x;
  const std::int64_t slots = results.shape[0];
  const std::int64_t experts = layer.experts.down.shape[0];
  const Tensor integers = context.allocate({2 * experts + slots}, DType::kInt32, x.device);
  const Groups groups{integers.slice(0, 0, experts), integers.slice(0, experts, experts),
                      ceil_div(slots, experts)};
  Tensor positions = integers.slice(0, 2 * experts, slots);

  // The experts write their results over plain rows.
  const Format format = first_format(layer.experts, layer.format);
  const RowShape shape(format, x.dtype, static_cast<int>(x.shape[1]));
  const Values rows =
      format == Format::kPlain ? results : allocate_values(format, shape, slots, false, x.device, context);
  ExpertsOptions options{.format = layer.format};
  if (weighs_in_experts(x.dtype)) options.weights = context.allocate({slots}, DType::kFloat32, x.device);

  gpu::sort_rows(queue, {.tokens = static_cast<int>(x.shape[0]),
                         .top_k = static_cast<int>(layer.topk_ids.shape[1]),
                         .experts = static_cast<int>(experts),
                         .hidden = static_cast<int>(x.shape[1]),
                         .x = Matrix(x),
                         .ids = Matrix(layer.topk_ids),
                         .topk_weights = Matrix(layer.topk_weights),
                         .format = format,
                         .rows = Planes(rows),
                         .row_weights = options.weights ? options.weights->as<float>() : nullptr,
                         .starts = groups.starts.as<int>(),
                         .counts = groups.counts.as<int>(),
                         .positions = positions.as<int>()});
  run_experts(rows, layer.experts, groups, options, results, context);
  return positions;
}

}  // namespace

Tensor local_moe(const LayerProblem& layer, const KernelPlan& plan, const std::vector<Tensor>& bias,
                 const std::optional<Tensor>& given_out, const Context& context) {
  const Tensor& x = layer.x;
  if (plan.kernel == KernelKind::kFewTokens)
    return gpu::moe_of_few_tokens(x, layer.topk_ids, layer.topk_weights, layer.experts, bias, given_out,
                                  context);
  const gpu::Queue queue(x.device, context);
  const Tensor results = context.allocate({layer.topk_ids.elements(), x.shape[1]}, x.dtype, x.device);
  Tensor positions;
  if (plan.kernel == KernelKind::kStreamK) {
    stream_k::run_experts(layer, plan, results, context);
  } else {
    positions = run_sorted_experts(layer, results, queue, context);
  }

  Tensor out = given_out ? *given_out : context.allocate({x.shape[0], x.shape[1]}, x.dtype, x.device);
  gpu::SumSlotsArgs sum{.tokens = static_cast<int>(x.shape[0]),
                        .top_k = static_cast<int>(layer.topk_ids.shape[1]),
                        .experts = static_cast<int>(layer.experts.down.shape[0]),
                        .hidden = static_cast<int>(x.shape[1]),
                        .ids = Matrix(layer.topk_ids),
                        .topk_weights = weighs_in_experts(x.dtype) ? Matrix() : Matrix(layer.topk_weights),
                        .rows = Matrix(results),
                        .positions = positions.as<int>(),
                        .out = Matrix(out),
                        .errors = device_errors(x.device)};
  std::ranges::transform(bias, sum.bias, [](const Tensor& term) { return Matrix(term); });
  gpu::sum_slots(queue, sum);
  return out;
}

}  // namespace tokenyard
