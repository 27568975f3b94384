// The backward passes of grouped_gemm and of the experts.
#include "layer/backward.h"

#include <utility>

#include "core/trace.h"
#include "layer/experts.h"
#include "layer/gemm_gradients.h"
#include "layer/kept.h"

namespace tokenyard {
namespace {

void check_grad(const Tensor& grad, const Values& rows, Dim width) {
  require_tensor("grad", grad, rows.data.device, {{"capacity", rows.data.shape[0]}, width});
  rows.format == Format::kPlain ? require_dtype("grad", grad, {rows.data.dtype})
                                : require_values("grad", grad);
}

Tensor shape_of(RowInput& grad) {
  const auto gathered = grad.gathered();
  return gathered ? gathered->shape() : grad.rows().data;
}

class ExpertsBackward {
 public:
  ExpertsBackward(RowInput grad, RowInput& rows, const Experts& weights, const Groups& groups,
                  const ExpertsOptions& options, const Wanted& wanted, const Context& context)
      : grad_(std::move(grad)),
        rows_(rows),
        weights_(weights),
        groups_(groups),
        options_(options),
        wanted_(wanted),
        context_(context),
        stacks_(weights),
        capacity_(shape_of(grad_).shape[0]),
        gemms_(shape_of(grad_), groups, options.format, context) {
    gemms_.check(stacks_.gate_up);
    gemms_.check(stacks_.down);
  }

  Gradients run(const ToTokens& to_tokens) {
    differentiate();
    if (to_tokens.after_down) to_tokens.after_down();
    if (wanted_.rows) find_rows();
    const std::optional<SlotSums> sums = to_tokens.slot_rows && wanted_.gate_up
                                             ? gemms_.slot_sums(found_, *to_tokens.slot_rows, first(0))
                                             : std::nullopt;
    if (sums) {
      found_.rows = sums->out;
      found_.weights = sums->slot_values;
    } else if (to_tokens.send) {
      to_tokens.send(found_);
    }
    find_down();
    if (to_tokens.after_down) to_tokens.after_down();
    if (wanted_.gate_up) find_gate_up(sums);
    return found_;
  }

 private:
  Trained down() const { return {stacks_.down, wanted_.down_kept}; }

  // The first GEMM has one weight, or those of the gate and the up projection.
  int first_count() const { return stacks_.up ? 2 : 1; }
  Trained first(int index) const {
    return index == 1 && stacks_.up ? Trained{*stacks_.up, wanted_.up_kept}
                                    : Trained{stacks_.gate_up, wanted_.gate_up_kept};
  }

  bool wants_first_bias() const { return wanted_.biases && weights_.gate_up_bias; }

  Matrix part(const Tensor& whole, int index) const {
    const Activation& activation = weights_.activation;
    return index == 0 || activation.gated() ? Matrix(columns_of(whole, index, activation)) : Matrix();
  }

  Tensor preactivation() const {
    if (options_.preactivation) return *options_.preactivation;
    const Stacks stacks = stacks_.first_for(options_.format, context_);
    Tensor again = gemms_.scratch(stacks.preactivation_width());
    compute_preactivation(rows_in(first_format(weights_, options_.format), rows_.rows(), groups_, context_),
                          stacks, weights_.gate_up_bias, groups_, again, context_);
    return again;
  }

  // From `grad` to the gradient of the preactivation, and to those of the rows' weights.
  void differentiate() {
    const int inner = stacks_.down.k();
    const int part_count = ceil_div(inner, kDotColumns);
    const Tensor saved = preactivation();
    Derivative derivative{weights_.activation, inner, part(saved, 0), part(saved, 1),
                          Matrix(options_.weights)};
    Tensor parts;
    if (wanted_.weights && options_.weights) {
      // Neighbouring rows are stored together.
      parts = context_.allocate({part_count, capacity_}, DType::kFloat32, saved.device);
      derivative.dots = Matrix(parts);
      std::swap(derivative.dots.row_step, derivative.dots.column_step);
    }

    std::optional<GemmProblem> quantized;
    if (const auto both = wanted_.down ? gemms_.quantized(grad_, down()) : std::nullopt) {
      grad_columns_ = both->columns;
      quantized = gemms_.input_gradient_problem(both->rows, down());
    }
    std::optional<Derived> fused;
    if (quantized && wanted_.gate_up && !wants_first_bias() && can_differentiate_to_fp8(derivative) &&
        gemms_.takes_panels(first(0)) && gemms_.takes_panels(first(1)))
      fused = differentiate_to_fp8(*quantized, derivative, stacks_.up.has_value(), context_);
    if (fused) {
      made_ = *std::move(fused);
    } else {
      differentiate_plainly(std::move(quantized), derivative);
    }
    if (parts.ndim != 0) find_row_weights(derivative.dots, part_count);
  }

  void differentiate_plainly(std::optional<GemmProblem> quantized, Derivative derivative) {
    const Tensor whole = gemms_.intermediate(stacks_.preactivation_width());
    if (wanted_.down) made_.intermediate = gemms_.intermediate(derivative.width);
    derivative.d_gate = part(whole, 0);
    derivative.d_up = part(whole, 1);
    if (wanted_.down) derivative.intermediate = Matrix(made_.intermediate);
    run_derivative(quantized ? *std::move(quantized) : gemms_.derivative_problem(grad_, down(), derivative),
                   derivative, context_);
    if (weights_.gate_up_bias && wanted_.biases)
      found_.gate_up_bias = gemms_.of_bias(whole, std::nullopt, *weights_.gate_up_bias);
    for (int index = 0; index < first_count(); ++index) {
      const Tensor own = stacks_.up ? columns_of(whole, index, weights_.activation) : whole;
      RowInput input(own);
      const auto both =
          wanted_.rows && wanted_.gate_up ? gemms_.quantized(input, first(index)) : std::nullopt;
      made_.gradients[index] = both.value_or(Operand{own, own});
    }
  }

  // A row's result is never needed: grad · (down · a + bias) is (downᵀ · grad) · a + grad · bias.
  void find_row_weights(const Matrix& parts, int part_count) {
    found_.weights = context_.allocate({capacity_}, DType::kFloat32, stacks_.down.data.device);
    gemms_.passes().dot_rows({.width = stacks_.down.n(),
                              .part_count = part_count,
                              .b_by_group = true,
                              .a = weights_.down_bias ? Matrix(grad_.rows().data) : Matrix(),
                              .b = Matrix(weights_.down_bias),
                              .parts = parts,
                              .dots = Matrix(found_.weights)});
  }

  void find_rows() {
    found_.rows = gemms_.of_rows(std::exchange(made_.gradients[0].rows, {}), first(0));
    if (!stacks_.up) return;
    const Tensor by_up = gemms_.of_rows(std::exchange(made_.gradients[1].rows, {}), first(1));
    gemms_.passes().add_rows(Matrix(by_up), stacks_.up->k(), Matrix(found_.rows));
  }

  // It lets go of `grad` and the intermediate, which nothing after it reads.
  void find_down() {
    RowInput grad = std::move(grad_);
    if (wanted_.biases && weights_.down_bias)
      found_.down_bias = gemms_.of_bias(grad.rows().data, options_.weights, *weights_.down_bias);
    if (!wanted_.down) return;
    const WgradRows columns = grad_columns_ ? *grad_columns_ : gemms_.columns_of(grad, true, down());
    grad_columns_.reset();
    found_.down = gemms_.of_weights(columns, std::exchange(made_.intermediate, {}), down());
  }

  void find_gate_up(const std::optional<SlotSums>& sums) {
    WgradRows rows = gemms_.columns_of(rows_, false, first(0));
    found_.gate_up = gemms_.of_weights(made_.gradients[0].columns, rows, first(0), sums);
    if (!stacks_.up) return;
    if (!gemms_.takes_panels(first(0)) || !gemms_.takes_panels(first(1)))
      rows = gemms_.columns_of(rows_, false, first(1));
    found_.up = gemms_.of_weights(made_.gradients[1].columns, rows, first(1));
  }

  RowInput grad_;
  RowInput& rows_;
  const Experts& weights_;
  const Groups& groups_;
  const ExpertsOptions& options_;
  const Wanted& wanted_;
  const Context& context_;
  Stacks stacks_;
  std::int64_t capacity_;
  GemmGradients gemms_;
  std::optional<WgradRows> grad_columns_;  // If they were quantised together with its rows.
  Derived made_;
  Gradients found_;
};

}  // namespace

Gradients run_experts_backward(RowInput grad, RowInput& rows, const Experts& weights, const Groups& groups,
                               const ExpertsOptions& options, const Wanted& wanted, const Context& context,
                               const ToTokens& to_tokens) {
  return ExpertsBackward(std::move(grad), rows, weights, groups, options, wanted, context).run(to_tokens);
}

Gradients grouped_gemm_backward(const Tensor& grad, const Values& rows, const Values& w, const Groups& groups,
                                const GemmOptions& options, const Wanted& wanted, const Context& context) {
  const Traced range("tokenyard grouped_gemm backward");
  check_gemm(rows, w, groups, options, context);
  check_grad(grad, rows, {"n", w.data.shape[1]});
  if (options.weights)
    throw ValueError("weights is set, but a backward pass takes none. Scale grad by them.");
  const Weights weights(w);
  const GemmGradients gemms(grad, groups, options.format, context);
  gemms.check(weights);
  const Trained weight{weights, wanted.gate_up_kept};
  check_kept("gate_up_kept", weight.kept, weights, options.format);
  Gradients found;
  if (wanted.rows) found.rows = gemms.of_rows(grad, weight);
  if (wanted.gate_up)
    found.gate_up = gemms.of_weights(grad, plain_rows(rows, grad.dtype, groups, context), weight);
  if (wanted.biases && options.bias) found.gate_up_bias = gemms.of_bias(grad, std::nullopt, *options.bias);
  return found;
}

Gradients experts_backward(const Tensor& grad, const Values& rows, const Experts& weights,
                           const Groups& groups, const ExpertsOptions& options, const Wanted& wanted,
                           const Context& context) {
  const Traced range("tokenyard experts backward");
  require_named_activation(weights);
  check_inputs(rows, weights, groups, options, grad.dtype, context);
  check_grad(grad, rows, {"hidden", width_of(rows)});
  check_kept(wanted, weights, options.format);
  RowInput input(rows);
  return run_experts_backward(RowInput(grad), input, weights, groups, options, wanted, context);
}

}  // namespace tokenyard
