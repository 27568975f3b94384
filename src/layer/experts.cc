#include "layer/experts.h"

#include <cmath>
#include <utility>

#include "core/portable.h"
#include "gemm/problem.h"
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

// The gate's and the up projection's entries of dimension 1.
std::pair<Tensor, Tensor> split(const Tensor& both, bool interleaved) {
  const std::int64_t inner = both.shape[1] / 2;
  if (interleaved) return {both.slice(1, 0, inner, 2), both.slice(1, 1, inner, 2)};
  return {both.slice(1, 0, inner), both.slice(1, inner, inner)};
}

// Rows that start on 16 bytes, so that the second product can read them as they are.
Tensor allocate_middle(const Tensor& rows, std::int64_t width, const Context& context) {
  return context.allocate({rows.shape[0], round_up<std::int64_t>(width, 8)}, rows.dtype, rows.device)
      .slice(1, 0, width);
}

Tensor activate_fused(const Tensor& rows, const Experts& weights, const Groups& groups,
                      const Context& context) {
  GemmProblem problem{.rows = rows,
                      .w = weights.gate_up,
                      .up = weights.up,
                      .bias = weights.gate_up_bias,
                      .activation = weights.activation,
                      .groups = groups,
                      .out = allocate_middle(rows, weights.down.shape[2], context)};
  if (weights.activation.gated()) {
    const bool interleaved = weights.activation.interleaved;
    if (!weights.up) std::tie(problem.w, problem.up) = split(weights.gate_up, interleaved);
    if (weights.gate_up_bias)
      std::tie(problem.bias, problem.up_bias) = split(*weights.gate_up_bias, interleaved);
  }
  run(problem, context);
  return problem.out;
}

Tensor activate_custom(const Tensor& rows, const Experts& weights, const Groups& groups,
                       const Context& context) {
  const std::int64_t width = weights.gate_up.shape[1];
  const Tensor product =
      context.allocate({rows.shape[0], weights.up ? 2 * width : width}, rows.dtype, rows.device);
  const auto multiply = [&](const Tensor& w, std::int64_t first) {
    GemmProblem problem{.rows = rows, .w = w, .groups = groups, .out = product.slice(1, first, width)};
    if (weights.gate_up_bias) problem.bias = weights.gate_up_bias->slice(1, first, width);
    run(problem, context);
  };
  multiply(weights.gate_up, 0);
  if (weights.up) multiply(*weights.up, width);
  Tensor middle = weights.custom_activation(product);
  check_weight("the activation's result", middle, rows,
               {{"capacity", rows.shape[0]}, {"inner", weights.down.shape[2]}});
  return middle;
}

}  // namespace

void check_experts(const Experts& weights, std::int64_t count, const Tensor& rows) {
  check_activation(weights.activation, weights.up.has_value());
  const Dim experts{"local experts", count};
  const Dim hidden{"hidden", rows.shape[1]};
  check_weight("down", weights.down, rows, {experts, hidden, {"inner"}});
  const Dim inner{"inner", weights.down.shape[2]};
  require_range("inner, the last dimension of down,", weights.down.shape[2], 1, kMaxWidth);
  const bool gated = weights.custom_activation ? weights.up || weights.gate_up.shape[1] != inner.size
                                               : weights.activation.gated();
  const Dim both = gated ? Dim{"2 × inner", 2 * weights.down.shape[2]} : inner;
  if (weights.up) {
    check_weight("gate_up[0]", weights.gate_up, rows, {experts, inner, hidden});
    check_weight("gate_up[1]", *weights.up, rows, {experts, inner, hidden});
  } else {
    check_weight("gate_up", weights.gate_up, rows, {experts, both, hidden});
  }
  check_bias("gate_up_bias", weights.gate_up_bias, rows, {experts, both});
  check_bias("down_bias", weights.down_bias, rows, {experts, hidden});
}

Tensor experts(const Tensor& rows, const Experts& weights, const Groups& groups,
               const ExpertsOptions& options, const Context& context) {
  check_rows(rows, groups, context);
  const std::int64_t capacity = rows.shape[0];
  check_experts(weights, groups.counts.shape[0], rows);
  if (options.weights) {
    require_tensor("weights", *options.weights, rows.device, {{"capacity", capacity}});
    require_dtype("weights", *options.weights, {DType::kFloat32});
  }
  // `out` may be `rows`: the first product has finished with them before the second writes.
  Tensor out = gemm_output(rows, {"hidden", rows.shape[1]}, options.out, context);
  const Tensor middle =
      (weights.custom_activation ? activate_custom : activate_fused)(rows, weights, groups, context);
  run({.rows = middle,
       .w = weights.down,
       .bias = weights.down_bias,
       .row_weights = options.weights,
       .groups = groups,
       .out = out},
      context);
  return out;
}

}  // namespace tokenyard
