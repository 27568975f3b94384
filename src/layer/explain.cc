// The explain functions of the experts and of the whole layer. They run the real calls' code on a DryRun.
#include "tokenyard/explain.h"

#include <algorithm>

#include "formats/values.h"
#include "gemm/describe.h"
#include "gemm/dry_run.h"
#include "gemm/select.h"
#include "layer/experts.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

constexpr const char* kSumPass = "sum each token's slots";

// The first GEMM may gather from `tokens`.
void list_experts(const Values& rows, Experts weights, const Spans& groups, const ExpertsOptions& options,
                  const Tensor& out, const DryRun& dry, bool sorted = false, const Tensor* tokens = nullptr) {
  if (weights.custom_activation) {
    const Weights down = Stacks(weights).down;
    const DType dtype = down.format == Format::kPlain ? down.data.dtype : out.dtype;
    weights.custom_activation = [&, dtype, inner = down.k()](const Tensor& preactivation) {
      dry.choices().back().passes.emplace_back("call the activation");
      return dry.context().allocate({preactivation.shape[0], inner}, dtype, out.device);
    };
  }
  if (out.elements() == 0 || groups.counts.elements() == 0) return;
  ExpertGemms gemms(rows, weights, groups, options, out, dry);
  if (sorted) gemms.take_rounded_rows(out);
  if (tokens != nullptr) gemms.gather_from(*tokens);
  gemms.run();
}

void check_layer(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Experts& weights,
                 const MoeTraits& traits) {
  require_tensor("x", x, x.device, {{"tokens"}, {"hidden"}});
  require_values("x", x);
  check_stacks(weights, weights.down.shape[0], x, traits.format);
  check_shared_expert(traits.shared, x, traits.format);
  require_range("the number of experts", weights.down.shape[0], traits.exchange_slots ? 0 : 1, kMaxExperts);
  require_range("hidden", x.shape[1], 1, kMaxWidth);
  require_tensor("topk_ids", topk_ids, x.device, {{"tokens", x.shape[0]}, {"top_k"}});
  require_dtype("topk_ids", topk_ids, {DType::kInt32, DType::kInt64});
  require_range("top_k", topk_ids.shape[1], 1, kMaxTopK);
  require_tensor("topk_weights", topk_weights, x.device,
                 {{"tokens", x.shape[0]}, {"top_k", topk_ids.shape[1]}});
  if (topk_weights.dtype != x.dtype) require_dtype("topk_weights", topk_weights, {DType::kFloat32, x.dtype});
  require_range("the number of slots", traits.exchange_slots.value_or(topk_ids.elements()), 0, kMaxRows);
  require_range("capacity", traits.capacity.value_or(0), 0, kMaxRows);
}

// The experts, on the rows and the groups that a dispatch of `slots` evenly routed slots would give, or with
// `sorted` a layer with no exchange.
void list_routed_experts(const Tensor& x, std::int64_t slots, const Experts& weights, const MoeTraits& traits,
                         bool sorted, const DeviceInfo& device, const DryRun& dry) {
  const Format format = traits.format;
  const std::int64_t count = weights.down.shape[0];
  const Tensor counts = dry.context().allocate({count}, DType::kInt32, x.device);
  const Groups groups{counts, counts,
                      std::max(ceil_div(slots, std::max<std::int64_t>(count, 1)),
                               traits.invariant || sorted ? kLeastInvariantRows : 1)};
  const Format travels_as = first_format(weights, format);
  const RowShape shape(travels_as, x.dtype, static_cast<int>(x.shape[1]));
  const Values rows = allocate_values(travels_as, shape, slots, false, x.device, dry.context());
  const Tensor out = dry.context().allocate({slots, x.shape[1]}, x.dtype, x.device);
  ExpertsOptions options{.format = format};
  const bool may_gather = traits.saves_for_backward && !traits.recompute && !traits.exchange_slots &&
                          !weights.custom_activation && travels_as == Format::kPlain &&
                          weights.gate_up_scaling.format == Format::kPlain &&
                          weights.down_scaling.format == Format::kPlain &&
                          preactivation_is_free(weights.gate_up, weights.up, weights.activation, device);
  if (may_gather)
    options.preactivation =
        dry.context().allocate({slots, Stacks(weights).preactivation_width()}, x.dtype, x.device);
  list_experts(rows, weights, groups, options, out, dry, sorted, may_gather ? &x : nullptr);
}

}  // namespace

std::vector<KernelChoice> explain_experts(const Values& rows, const Experts& weights, const Groups& groups,
                                          const ExpertsOptions& options, const ExplainOptions& on) {
  require_same_kind(rows.data.device, on.device);
  check_row_shapes(rows);
  check_group_shapes(groups, rows.data.device);
  check_stacks(weights, groups.counts.shape[0], rows, options.format);
  check_row_options(weights, options, rows.data.shape[0], result_type(rows, options.out), rows.data.device);
  const DryRun dry(on);
  const Tensor out = gemm_output(rows, {"hidden", width_of(rows)}, options.out, dry.context());
  list_experts(rows, weights, groups, options, out, dry);
  return dry.choices();
}

std::vector<KernelChoice> explain_moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                                      const Experts& weights, const MoeTraits& traits,
                                      const ExplainOptions& on) {
  require_same_kind(x.device, on.device);
  check_layer(x, topk_ids, topk_weights, weights, traits);
  const DryRun dry(on);
  std::vector<KernelChoice>& choices = dry.choices();
  if (traits.shared != nullptr) {
    const Tensor out = dry.context().allocate({x.shape[0], x.shape[1]}, x.dtype, x.device);
    list_experts(x, *traits.shared, whole_span(x.device), {.format = traits.format}, out, dry);
    for (KernelChoice& choice : choices) choice.gemm.insert(0, "shared ");
  }

  const KernelPlan plan = select_kernel(LayerProblem{.x = x,
                                                     .topk_ids = topk_ids,
                                                     .topk_weights = topk_weights,
                                                     .experts = weights,
                                                     .format = traits.format,
                                                     .has_exchange = traits.exchange_slots.has_value(),
                                                     .has_capacity = traits.capacity.has_value(),
                                                     .saves_for_backward = traits.saves_for_backward,
                                                     .invariant = traits.invariant},
                                        on.device);
  if (plan.kernel != KernelKind::kUnfused) {
    dry.add("gate_up", plan, weights.gate_up);
    dry.add("down", plan, weights.down);
    if (plan.kernel != KernelKind::kFewTokens) choices.back().passes.emplace_back(kSumPass);
    return choices;
  }

  // Only an exchange heeds a capacity.
  const std::int64_t slots = traits.exchange_slots
                                 ? std::min(*traits.exchange_slots, traits.capacity.value_or(kMaxRows))
                                 : topk_ids.elements();
  const std::size_t first = choices.size();
  list_routed_experts(x, slots, weights, traits, plan.without_exchange, on.device, dry);
  if (choices.size() == first) return choices;
  std::vector<std::string>& before = choices[first].passes;
  const bool gathers = choices[first].kernel == name_of(KernelKind::kHopperGathering);
  const std::string gather = gathers                 ? "find each row's token"
                             : plan.without_exchange ? "sort the rows by expert"
                                                     : "dispatch";
  before.insert(before.begin(), on.device.is_gpu() ? text(gather, ", which stream_k cannot replace because ",
                                                          reason_for(plan))
                                                   : gather);
  choices.back().passes.emplace_back(plan.without_exchange ? kSumPass : "combine");
  return choices;
}

bool preactivation_is_free(const Tensor& gate_up, const std::optional<Tensor>& up,
                           const Activation& activation, const DeviceInfo& device) {
  if (gate_up.ndim != 3 || (up && up->ndim != 3)) return false;
  const std::int64_t width = gate_up.shape[1] * (up ? 2 : 1);
  const std::int64_t inner = activation.gated() ? width / 2 : width;
  // Two rows, since the stride of one would not count.
  const auto new_rows = [&](std::int64_t columns) {
    return Tensor::dense(nullptr, {2, columns}, gate_up.dtype);
  };
  GemmProblem first{.rows = new_rows(gate_up.shape[2]),
                    .w = Weights(gate_up),
                    .activation = activation,
                    .out = new_rows(inner),
                    .padded_out = true};
  if (up) first.up = Weights(*up);
  if (activation.gated()) split_gate(first, static_cast<int>(inner), activation);
  set_saved_preactivation(first, new_rows(width), activation);
  return select_kernel(first, device).can_save_preactivation;
}

}  // namespace tokenyard
