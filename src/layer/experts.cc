#include "layer/experts.h"

#include <cmath>
#include <utility>

#include "formats/values.h"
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

Weights weights_of(const Tensor& data, const Scaling& scaling) {
  return Weights({scaling.format, data, scaling.scales, scaling.outer_scale});
}

// One call's weights, as the products take them.
struct Stacks {
  Weights gate_up;
  std::optional<Weights> up;
  Weights down;

  explicit Stacks(const Experts& experts)
      : gate_up(weights_of(experts.gate_up, experts.gate_up_scaling)),
        down(weights_of(experts.down, experts.down_scaling)) {
    if (experts.up) up = weights_of(*experts.up, experts.up_scaling);
  }

  void quantize_plain(const Context& context) {
    for (Weights* stack : {&gate_up, up ? &*up : nullptr, &down}) {
      if (stack != nullptr && stack->format == Format::kPlain) *stack = quantize_weights(*stack, context);
    }
  }
};

// The type of the plain rows that meet `weights`, or that they give.
DType type_beside(const Weights& weights, DType result) {
  return weights.format == Format::kPlain ? weights.data.dtype : result;
}

// Parts a first product's weights and bias into the gate's and the up projection's.
void split_gate(GemmProblem& problem, int inner, bool interleaved) {
  const int second = interleaved ? 1 : inner;
  const int step = interleaved ? 2 : 1;
  if (!problem.up) {
    problem.up = problem.w.rows(second, inner, step);
    problem.w = problem.w.rows(0, inner, step);
  }
  if (!problem.bias) return;
  problem.up_bias = problem.bias->slice(1, second, inner, step);
  problem.bias = problem.bias->slice(1, 0, inner, step);
}

// The whole first product, through the caller's own activation.
Tensor activate_custom(const GemmProblem& first, const Experts& experts, int inner, DType product_type,
                       DType middle_type, const Context& context) {
  const Tensor& rows = first.rows.data;
  const std::int64_t width = first.w.n();
  const Tensor product =
      context.allocate({rows.shape[0], first.up ? 2 * width : width}, product_type, rows.device);
  const auto multiply = [&](const Weights& w, std::int64_t column) {
    GemmProblem part{
        .rows = first.rows, .w = w, .groups = first.groups, .out = product.slice(1, column, width)};
    if (first.bias) part.bias = first.bias->slice(1, column, width);
    run(part, context);
  };
  multiply(first.w, 0);
  if (first.up) multiply(*first.up, width);
  Tensor middle = experts.custom_activation(product);
  require_tensor("the activation's result", middle, rows.device,
                 {{"capacity", rows.shape[0]}, {"inner", inner}});
  require_dtype("the activation's result", middle, {middle_type});
  return middle;
}

}  // namespace

void check_experts(const Experts& weights, std::int64_t count, const Values& rows, Format format) {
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
  const bool gated = weights.custom_activation ? weights.up || weights.gate_up.shape[1] != width
                                               : weights.activation.gated();
  const Dim both = gated ? Dim{"2 × inner", 2 * width} : inner;
  if (stacks.up) {
    check_weights("gate_up[0]", stacks.gate_up, rows, experts, inner, hidden);
    check_weights("gate_up[1]", *stacks.up, rows, experts, inner, hidden);
    if (stacks.up->format != stacks.gate_up.format) {
      throw ValueError(text("gate_up[0] has format ", to_string(stacks.gate_up.format),
                            " and gate_up[1] has ", to_string(stacks.up->format),
                            ", but they must have the same."));
    }
    require_dtype("gate_up[1]", stacks.up->data, {stacks.gate_up.data.dtype});
  } else {
    check_weights("gate_up", stacks.gate_up, rows, experts, both, hidden);
  }
  check_bias("gate_up_bias", weights.gate_up_bias, rows, {experts, both});
  check_bias("down_bias", weights.down_bias, rows, {experts, hidden});
}

Format first_format(const Experts& weights, Format format) {
  return entering_format(format, Stacks(weights).gate_up);
}

Tensor experts(const Values& rows, const Experts& weights, const Groups& groups,
               const ExpertsOptions& options, const Context& context) {
  check_rows(rows, groups, context);
  const std::int64_t capacity = rows.data.shape[0];
  const Device device = rows.data.device;
  check_experts(weights, groups.counts.shape[0], rows, options.format);
  if (options.weights) {
    require_tensor("weights", *options.weights, device, {{"capacity", capacity}});
    require_dtype("weights", *options.weights, {DType::kFloat32});
  }
  // `out` may be `rows`: the first product has finished with them before the second writes.
  Tensor out = gemm_output(rows, {"hidden", width_of(rows)}, options.out, context);
  Stacks stacks(weights);
  const DType product_type = type_beside(stacks.gate_up, out.dtype);
  const DType middle_type = type_beside(stacks.down, out.dtype);
  if (options.format == Format::kFp8) stacks.quantize_plain(context);

  GemmProblem first{.rows = rows_in(first_format(weights, options.format), rows, groups, context),
                    .w = stacks.gate_up,
                    .up = stacks.up,
                    .bias = weights.gate_up_bias,
                    .groups = groups};
  GemmProblem second{.w = stacks.down,
                     .bias = weights.down_bias,
                     .row_weights = options.weights,
                     .groups = groups,
                     .out = out};
  const int inner = stacks.down.k();
  const Format middle = entering_format(options.format, stacks.down);
  Tensor link_scratch;
  if (weights.custom_activation) {
    second.rows = rows_in(middle, activate_custom(first, weights, inner, product_type, middle_type, context),
                          groups, context);
  } else {
    if (weights.activation.gated()) split_gate(first, inner, weights.activation.interleaved);
    first.activation = weights.activation;
    first.row_weights = options.weights;
    first.out = second.rows = scratch_rows(middle, middle_type, capacity, inner, device, context);
    first.padded_out = second.weigh_bias_alone = true;
    first.link = Link::kFirst;
    second.link = Link::kSecond;
    first.link_scratch = second.link_scratch = &link_scratch;
    run(first, context);
  }
  run(second, context);
  return out;
}

}  // namespace tokenyard
