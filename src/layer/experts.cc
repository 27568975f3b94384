#include "layer/experts.h"

#include <cmath>
#include <utility>

#include "core/trace.h"
#include "formats/values.h"
#include "gemm/common/alignment.h"
#include "gemm/plan.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

void check_activation(const Activation& activation, bool separate_up) {
  require_range("the activation's kind", static_cast<int>(activation.kind), 0,
                static_cast<int>(Activation::Kind::kGelu));
  if (!(activation.limit > 0) || !std::isfinite(activation.alpha) || !std::isfinite(activation.up_offset)) {
    throw ValueError(text("activation has alpha=", activation.alpha, ", limit=", activation.limit,
                          " and up_offset=", activation.up_offset,
                          ", but limit must be positive and the others finite."));
  }
  if (separate_up && (!activation.gated() || activation.interleaved)) {
    throw ValueError("gate_up is a pair, so the activation must have a gate and must not be interleaved.");
  }
}

// The type of the plain rows that `weights` take or give.
DType plain_type_for(const Weights& weights, DType result) {
  return weights.format == Format::kPlain ? weights.data.dtype : result;
}

// Whether a GPU's first GEMM both multiplies and stores in float16.
bool runs_in_float16(const GemmProblem& first) {
  return first.out.data.dtype == DType::kFloat16 &&
         gemm_row_format(Format::kPlain, first.w) == Format::kPlain &&
         plain_type_for(first.w, DType::kFloat16) == DType::kFloat16;
}

// Has the first GEMM fill `preactivation` as it runs. Returns false, and leaves it as it was, if it cannot.
bool save_preactivation(GemmProblem& first, const Tensor& preactivation, const Activation& activation,
                        const Launcher& launcher) {
  set_saved_preactivation(first, preactivation, activation);
  if (launcher.plan(first).can_save_preactivation) return true;
  first.saved_gate.reset();
  first.saved_up.reset();
  return false;
}

// Whether both GEMMs have the kernel that can leave the intermediate in bfloat16, and quantise it to `format`
// as it loads it.
bool second_quantizes(GemmProblem first, GemmProblem second, Format format, const Launcher& launcher) {
  const Tensor& out = second.out.data;
  first.out = second.rows =
      Tensor::dense(nullptr, {out.shape[0], second.w.k()}, DType::kBFloat16, out.device);
  second.round_rows_to = format;
  return launcher.plan(first).kernel == KernelKind::kSplitK &&
         launcher.plan(second).kernel == KernelKind::kSplitK;
}

// For matrices that a kernel takes as they are, whose rows are contiguous and in order.
bool ends_before(const Tensor& a, const Tensor& b) {
  return bytes_between(a, b) >= ((a.shape[0] - 1) * a.strides[0] + a.shape[1]) * size_of(a.dtype);
}

// For GemmChain::overlaps. Only GEMMs that have counters can, so the others are spared the question.
bool can_overlap(const GemmProblem& first, const GemmProblem& second, const Launcher& launcher) {
  const KernelPlan primary = launcher.plan(first);
  if (!primary.reports_progress ||
      (first.chain->counters.data == nullptr && !primary.tiles.dynamic_scheduling))
    return false;
  const Tensor& rows = first.rows.data;
  const Tensor& out = second.out.data;
  const bool in_place = out.data == rows.data && out.strides == rows.strides && out.dtype == rows.dtype;
  const KernelPlan secondary = launcher.plan(second);
  return (in_place || ends_before(out, rows) || ends_before(rows, out)) &&
         secondary.tiles.pdl_role == PdlRole::kSecondary && secondary.kernel != KernelKind::kSplitK &&
         secondary.kernel != KernelKind::kHopperRepackedFp8Blocks && !secondary.rows_via_scratch &&
         !secondary.result_via_scratch;
}

// The intermediate, from the whole preactivation and the caller's own activation.
Tensor activate_custom(const GemmProblem& first, const Stacks& stacks, const Experts& experts,
                       DType preactivation_type, DType intermediate_dtype, const Launcher& launcher) {
  const Tensor& rows = first.rows.data;
  const Tensor preactivation = launcher.context().allocate({rows.shape[0], stacks.preactivation_width()},
                                                           preactivation_type, rows.device);
  compute_preactivation(first.rows, stacks, first.bias, first.groups, preactivation, launcher);
  Tensor intermediate = experts.custom_activation(preactivation);
  require_tensor("the activation's result", intermediate, rows.device,
                 {{"capacity", rows.shape[0]}, {"inner", stacks.down.k()}});
  require_dtype("the activation's result", intermediate, {intermediate_dtype});
  return intermediate;
}

}  // namespace

Stacks::Stacks(const Experts& experts)
    : gate_up(weights_of(experts.gate_up, experts.gate_up_scaling)),
      down(weights_of(experts.down, experts.down_scaling)) {
  if (experts.up) up = weights_of(*experts.up, experts.up_scaling);
}

Stacks Stacks::first_for(Format format, const Launcher& launcher) const {
  Stacks stacks = *this;
  stacks.gate_up = weights_for(format, gate_up, launcher);
  if (up) stacks.up = weights_for(format, *up, launcher);
  return stacks;
}

Tensor columns_of(const Tensor& whole, int part, const Activation& activation) {
  if (!activation.gated()) return whole;
  const std::int64_t inner = whole.shape[1] / 2;
  return activation.interleaved ? whole.slice(1, part, inner, 2) : whole.slice(1, part * inner, inner);
}

void split_gate(GemmProblem& problem, int inner, const Activation& activation) {
  const int step = activation.interleaved ? 2 : 1;
  if (!problem.up) {
    problem.up = problem.w.rows(activation.interleaved ? 1 : inner, inner, step);
    problem.w = problem.w.rows(0, inner, step);
  }
  if (!problem.bias) return;
  problem.up_bias = columns_of(*problem.bias, 1, activation);
  problem.bias = columns_of(*problem.bias, 0, activation);
}

void set_saved_preactivation(GemmProblem& first, const Tensor& preactivation, const Activation& activation) {
  first.saved_gate = columns_of(preactivation, 0, activation);
  if (first.up) first.saved_up = columns_of(preactivation, 1, activation);
}

void compute_preactivation(const Values& rows, const Stacks& stacks, const std::optional<Tensor>& bias,
                           const Spans& groups, const Tensor& preactivation, const Launcher& launcher) {
  const std::int64_t width = stacks.gate_up.n();
  const auto multiply = [&](std::string_view name, const Weights& w, std::int64_t column) {
    GemmProblem part{.rows = rows, .w = w, .groups = groups, .out = preactivation.slice(1, column, width)};
    if (bias) part.bias = bias->slice(1, column, width);
    launcher.gemm(name, part);
  };
  multiply(stacks.up ? "gate" : "gate_up", stacks.gate_up, 0);
  if (stacks.up) multiply("up", *stacks.up, width);
}

void check_stacks(const Experts& weights, std::int64_t count, const Values& rows, Format format) {
  check_activation(weights.activation, weights.up.has_value());
  const Stacks stacks(weights);
  const Dim experts{"local experts", count};
  const Dim hidden{"hidden", width_of(rows)};
  check_weights("down", stacks.down, rows, experts, hidden, {"inner"});
  const std::int64_t width = width_of(stacks.down);
  const Dim inner{"inner", width};
  require_range("inner, the last dimension of down,", width, 1, kMaxWidth);
  require_row_format(format, "hidden", width_of(rows));
  require_row_format(format, "inner", width);
  check_row_format("gate_up", stacks.gate_up, format);
  check_row_format("down", stacks.down, format);
  const bool gated = weights.custom_activation ? weights.up || weights.gate_up.shape[1] != width
                                               : weights.activation.gated();
  const Dim both = gated ? Dim{"2 × inner", 2 * width} : inner;
  if (stacks.up) {
    check_weights("gate_up[0]", stacks.gate_up, rows, experts, inner, hidden);
    check_weights("gate_up[1]", *stacks.up, rows, experts, inner, hidden);
    check_alike(stacks.gate_up, *stacks.up);
  } else {
    check_weights("gate_up", stacks.gate_up, rows, experts, both, hidden);
  }
  check_bias("gate_up_bias", weights.gate_up_bias, rows, {experts, both});
  check_bias("down_bias", weights.down_bias, rows, {experts, hidden});
}

void check_shared_expert(const Experts* shared, const Tensor& x, Format format) {
  if (shared == nullptr) return;
  try {
    check_stacks(*shared, 1, x, format);
  } catch (const ValueError& error) {
    throw ValueError(text("In the shared expert, ", error.what()));
  } catch (const TypeError& error) {
    throw TypeError(text("In the shared expert, ", error.what()));
  }
}

void require_named_activation(const Experts& weights) {
  if (!weights.custom_activation) return;
  throw ValueError(
      "custom_activation is set, but its derivative is not known. Use grouped_gemm and its backward.");
}

void check_row_options(const Experts& weights, const ExpertsOptions& options, std::int64_t capacity,
                       DType dtype, Device device) {
  check_row_weights(options.weights, capacity, device);
  if (!options.preactivation) return;
  require_named_activation(weights);
  require_tensor("preactivation", *options.preactivation, device,
                 {{"capacity", capacity}, {"width", Stacks(weights).preactivation_width()}});
  require_dtype("preactivation", *options.preactivation, {dtype});
}

void check_inputs(const Values& rows, const Experts& weights, const Groups& groups,
                  const ExpertsOptions& options, DType dtype, const Context& context) {
  check_rows(rows, groups, context);
  check_writers(groups, rows.data.shape[0], context);
  check_stacks(weights, groups.counts.shape[0], rows, options.format);
  check_row_options(weights, options, rows.data.shape[0], dtype, rows.data.device);
}

void check_experts(const Values& rows, const Experts& weights, const Groups& groups,
                   const ExpertsOptions& options, const Context& context) {
  check_inputs(rows, weights, groups, options, result_type(rows, options.out), context);
  if (options.out) gemm_output(rows, {"hidden", width_of(rows)}, options.out, context);
}

Format first_format(const Experts& weights, Format format) {
  return gemm_row_format(format, Stacks(weights).gate_up);
}

Tensor experts(const Values& rows, const Experts& weights, const Groups& groups,
               const ExpertsOptions& options, const Context& context) {
  const Traced range("tokenyard experts");
  check_experts(rows, weights, groups, options, context);
  Tensor out = gemm_output(rows, {"hidden", width_of(rows)}, options.out, context);
  run_experts(rows, weights, groups, options, out, context);
  return out;
}

ExpertGemms::ExpertGemms(const Values& rows, const Experts& weights, const Spans& groups,
                         const ExpertsOptions& options, const Tensor& out, const Launcher& launcher)
    : weights_(weights),
      options_(options),
      launcher_(launcher),
      given_(weights),
      stacks_(given_.first_for(options.format, launcher)) {
  first = {.rows = rows_in(gemm_row_format(options.format, given_.gate_up), rows, groups, launcher),
           .w = stacks_.gate_up,
           .up = stacks_.up,
           .bias = weights.gate_up_bias,
           .groups = groups};
  second = {.w = weights_for(options.format, stacks_.down, launcher),
            .bias = weights.down_bias,
            .row_weights = options.weights,
            .groups = groups,
            .out = out};
  if (weights.custom_activation) return;

  const int inner = stacks_.down.k();
  Format intermediate = gemm_row_format(options.format, second.w);
  if (weights.activation.gated()) split_gate(first, inner, weights.activation);
  first.activation = weights.activation;
  first.row_weights = options.weights;
  DType type = intermediate_type(plain_type_for(given_.down, out.dtype), out.device);
  if (groups.expected_rows == 1 && intermediate != Format::kPlain &&
      second_quantizes(first, second, intermediate, launcher)) {
    second.round_rows_to = std::exchange(intermediate, Format::kPlain);
    type = DType::kBFloat16;
  }
  // A kernel that unpacks its weights takes FP8 rows widened to 16 bits. Storing them so saves two passes.
  first.round_to_fp8 = intermediate == Format::kFp8 && second.w.format != Format::kFp8Block &&
                       second.w.repacking != Repacking::kForFp8Blocks &&
                       launcher.plan(first).can_round_to_fp8;
  first.out = second.rows = scratch_rows(first.round_to_fp8 ? Format::kPlain : intermediate, type,
                                         out.shape[0], inner, out.device, launcher.context());
  first.large_weights_last = second.large_weights_last = options.weights && runs_in_float16(first);
  first.padded_out = second.weigh_bias_only = true;
  first.pdl_role = PdlRole::kPrimary;
  second.pdl_role = PdlRole::kSecondary;
  first.chain = second.chain = &chain;
}

bool ExpertGemms::take_rounded_rows(const Tensor& rows) {
  if (first.rows.format == Format::kPlain) return false;
  const KernelPlan plan = launcher_.plan(first);
  const bool widens =
      plan.rows_via_scratch && plan.kernel != KernelKind::kPortable && plan.scratch_type == rows.dtype;
  if (widens) first.rows = rows;
  return widens;
}

bool ExpertGemms::gather_from(const Tensor& tokens) {
  if (!options_.preactivation || first.rows.format != Format::kPlain) return false;
  GemmProblem saving = first;
  saving.gathered = {tokens,
                     Tensor::dense(nullptr, {first.rows.data.shape[0]}, DType::kInt32, tokens.device)};
  set_saved_preactivation(saving, *options_.preactivation, weights_.activation);
  if (launcher_.plan(saving).kernel != KernelKind::kHopperGathering) return false;
  first.gathered = saving.gathered;
  return true;
}

void ExpertGemms::run() {
  if (weights_.custom_activation) {
    const DType dtype = second.out.data.dtype;
    const Tensor intermediate =
        activate_custom(first, stacks_, weights_, plain_type_for(given_.gate_up, dtype),
                        plain_type_for(given_.down, dtype), launcher_);
    second.rows = rows_in(gemm_row_format(options_.format, second.w), intermediate, first.groups, launcher_);
  } else {
    if (const auto& preactivation = options_.preactivation;
        preactivation && !save_preactivation(first, *preactivation, weights_.activation, launcher_))
      compute_preactivation(first.rows, stacks_, weights_.gate_up_bias, first.groups, *preactivation,
                            launcher_);
    chain.overlaps = can_overlap(first, second, launcher_);
    launcher_.gemm("gate_up", first);
  }
  launcher_.gemm("down", second);
}

void run_experts(const Values& rows, const Experts& weights, const Spans& groups,
                 const ExpertsOptions& options, const Tensor& out, const Launcher& launcher) {
  ExpertGemms(rows, weights, groups, options, out, launcher).run();
}

}  // namespace tokenyard
