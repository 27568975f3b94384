#include "layer/local_moe.h"

#include <algorithm>
#include <utility>

#include "formats/values.h"
#include "gemm/common/cuda/args.h"
#include "gemm/common/cuda/with_sm90.h"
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
  std::int64_t taken = 0;
  const Tensor integers =
      context.allocate({3 * experts + GemmChain::kTileCounters + 2 * slots}, DType::kInt32, x.device);
  const auto take = [&](std::int64_t count) {
    return integers.slice(0, std::exchange(taken, taken + count), count);
  };
  const Groups groups{take(experts), take(experts), std::max(ceil_div(slots, experts), kLeastInvariantRows)};
  const Tensor zeros = take(GemmChain::kTileCounters + experts);
  const Tensor tokens = take(slots);
  Tensor positions = take(slots);

  // The experts write their results over plain rows.
  const Format format = first_format(layer.experts, layer.format);
  const RowShape shape(format, x.dtype, static_cast<int>(x.shape[1]));
  Values rows =
      format == Format::kPlain ? results : allocate_values(format, shape, slots, false, x.device, context);
  ExpertsOptions options{.format = layer.format};
  if (weighs_in_experts(x.dtype)) options.weights = context.allocate({slots}, DType::kFloat32, x.device);

  const Launcher launcher(context);
  ExpertGemms gemms(rows, layer.experts, groups, options, results, launcher);
  const KernelPlan first = launcher.plan(gemms.first);
  if (gemms.take_rounded_rows(results)) rows = results;
  gemms.chain = {.counters = zeros, .starts_next_kernel = true};
  const bool gathers = first.gathers_well && x.shape[0] * Matrix(x).row_step <= GatheredRows::kMaxBytes;
  if (gathers) {
    // Tokens that are to be quantised are, but only once each.
    const bool plain = format == Format::kPlain;
    gemms.first.gathered = {plain ? x : rows.data, tokens};
    if (plain) rows = {};
  }

  gpu::sort_rows(queue, {.tokens = static_cast<int>(x.shape[0]),
                         .top_k = static_cast<int>(layer.topk_ids.shape[1]),
                         .experts = static_cast<int>(experts),
                         .hidden = static_cast<int>(x.shape[1]),
                         .x = Matrix(x),
                         .ids = Matrix(layer.topk_ids),
                         .topk_weights = Matrix(layer.topk_weights),
                         .format = format,
                         .rows = Planes(rows),
                         .row_tokens = gathers ? tokens.as<int>() : nullptr,
                         .row_weights = options.weights ? options.weights->as<float>() : nullptr,
                         .starts = groups.starts.as<int>(),
                         .counts = groups.counts.as<int>(),
                         .positions = positions.as<int>(),
                         .zeros = zeros.as<int>(),
                         .zero_count = static_cast<int>(zeros.shape[0])});
  gemms.run();
  return positions;
}

void run_split_k(const LayerProblem& layer, const KernelPlan& plan, const Tensor& results,
                 const gpu::Queue& queue, const Context& context) {
  SlotGemms gemms(layer, results, context);
  GemmChain chain{.starts_next_kernel = true};
  KernelPlan own = plan;
  for (GemmProblem* gemm : {&gemms.first, &gemms.second}) {
    gemm->round_rows_to = gemms.row_format;
    gemm->large_weights_last = true;
    gemm->weigh_bias_only = gemm == &gemms.second;
    gemm->chain = &chain;
    own.tiles.pdl_role = gemm->weigh_bias_only ? PdlRole::kSecondary : PdlRole::kPrimary;
    if constexpr (gpu::kWithSm90) {
      sm90::split_k::launch(*gemm, {layer.topk_ids, gemms.topk_weights}, own, queue);
    } else {
      gpu::refuse_sm90();
    }
  }
}

}  // namespace

SlotGemms::SlotGemms(const LayerProblem& layer, const Tensor& results, const Context& context)
    : row_format(first_format(layer.experts, layer.format)),
      // FP8 values times their scales may not fit in float16.
      type(row_format == Format::kPlain ? layer.x.dtype : DType::kBFloat16),
      topk_weights(weighs_in_experts(layer.x.dtype) ? Matrix(layer.topk_weights) : Matrix()) {
  const Experts& experts = layer.experts;
  const Stacks stacks(experts);
  const Tensor intermediate = context.allocate({results.shape[0], stacks.down.k()}, type, results.device);
  first = {.rows = layer.x,
           .w = stacks.gate_up,
           .up = stacks.up,
           .bias = experts.gate_up_bias,
           .activation = experts.activation,
           .out = intermediate};
  if (experts.activation.gated()) split_gate(first, stacks.down.k(), experts.activation);
  second = {.rows = intermediate, .w = stacks.down, .bias = experts.down_bias, .out = results};
}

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
  } else if (plan.kernel == KernelKind::kSplitK) {
    run_split_k(layer, plan, results, queue, context);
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
