// The backward passes of grouped_gemm and of the experts.
#include "tokenyard/backward.h"

#include "core/trace.h"
#include "gemm/common/gradient_passes.h"
#include "gemm/common/panels.h"
#include "gemm/common/problem.h"
#include "gemm/common/wgrad.h"
#include "layer/experts.h"
#include "layer/kept.h"

namespace tokenyard {
namespace {

void check_grad(const Tensor& grad, const Values& rows, Dim width) {
  require_tensor("grad", grad, rows.data.device, {{"capacity", rows.data.shape[0]}, width});
  rows.format == Format::kPlain ? require_dtype("grad", grad, {rows.data.dtype})
                                : require_values("grad", grad);
}

// The gradients of one call's GEMMs. They share its groups, its format and the type of its `grad`.
class GemmGradients {
 public:
  GemmGradients(const Tensor& grad, const Groups& groups, Format format, const Context& context)
      : groups_(groups),
        context_(context),
        capacity_(grad.shape[0]),
        dtype_(grad.dtype),
        device_(grad.device),
        fp8_(format == Format::kFp8),
        passes_(make_passes(groups, capacity_, context)) {}

  void check(const Weights& w) const {
    if (w.format != Format::kPlain || w.data.dtype == dtype_) return;
    throw TypeError(text("grad is ", to_string(dtype_), " and a weight is ", to_string(w.data.dtype),
                         ", but a backward pass needs them to have one type."));
  }

  GradientPasses& passes() const { return *passes_; }

  Tensor scratch(std::int64_t width) const {
    return scratch_rows(Format::kPlain, dtype_, capacity_, width, device_, context_).data;
  }

  // The same, for values that only another GEMM will read.
  Tensor intermediate(std::int64_t width) const {
    const DType type = intermediate_type(dtype_, device_);
    return scratch_rows(Format::kPlain, type, capacity_, width, device_, context_).data;
  }

  // The GEMM that takes `grad` back through `w`. It has no `out` yet.
  GemmProblem input_gradient_problem(const Tensor& grad, const Weights& w, const Kept& kept) const {
    const Weights turned(kept.transposed ? *kept.transposed
                                         : transposed(w.format == Format::kPlain ? w.data : widened(w)));
    const Format format = format_for(w, kept);
    return {.rows = rows_in(format, grad, groups_, context_),
            .w = weights_for(format, turned, context_),
            .groups = groups_};
  }

  Tensor of_rows(const Tensor& grad, const Weights& w, const Kept& kept) const {
    GemmProblem problem = input_gradient_problem(grad, w, kept);
    problem.out = context_.allocate({capacity_, w.k()}, dtype_, device_);
    run(problem, context_);
    return problem.out.data;
  }

  std::optional<Tensor> of_weights(const Tensor& grad, const Tensor& rows, const Weights& w,
                                   const Kept& kept) const {
    const Tensor out = kept.sum ? *kept.sum : allocate_like(w);
    run(WgradProblem{grad, rows, groups_, out, kept.sum.has_value(), format_for(w, kept)}, context_);
    return kept.sum ? std::nullopt : std::optional(out);
  }

  Tensor of_bias(const Tensor& grad, const std::optional<Tensor>& row_weights, const Tensor& bias) const {
    Tensor out = context_.allocate({bias.shape[0], bias.shape[1]}, bias.dtype, device_);
    passes_->sum_groups(Matrix(grad), Matrix(row_weights), static_cast<int>(bias.shape[1]), Matrix(out));
    return out;
  }

 private:
  Format format_for(const Weights& w, const Kept& kept) const {
    return fp8_ && (w.format == Format::kPlain || kept.transposed) ? Format::kFp8 : Format::kPlain;
  }

  Tensor allocate_like(const Weights& w) const {
    const bool is_transposed = w.format == Format::kPlain && w.data.strides[1] < w.data.strides[2];
    return is_transposed ? transposed(context_.allocate({w.groups(), w.k(), w.n()}, dtype_, device_))
                         : context_.allocate({w.groups(), w.n(), w.k()}, dtype_, device_);
  }

  // Quantised weights have their scales along k, but the input gradient sums along n. So they are widened.
  Tensor widened(const Weights& w) const {
    const std::int64_t rows = std::int64_t{w.groups()} * w.n();
    const Tensor lines = scratch_rows(Format::kPlain, dtype_, rows, w.k(), device_, context_).data;
    passes_->widen_weights(is_repacked(w) ? unpacked(w, context_) : w, Matrix(lines));
    return as_stack(lines, w.groups(), w.n());
  }

  const Groups& groups_;
  const Context& context_;
  std::int64_t capacity_;
  DType dtype_;
  Device device_;
  bool fp8_;
  std::unique_ptr<GradientPasses> passes_;
};

class ExpertsBackward {
 public:
  ExpertsBackward(const Tensor& grad, const Values& rows, const Experts& weights, const Groups& groups,
                  const ExpertsOptions& options, const Wanted& wanted, const Context& context)
      : grad_(grad),
        rows_(rows),
        weights_(weights),
        groups_(groups),
        options_(options),
        wanted_(wanted),
        context_(context),
        stacks_(weights),
        gemms_(grad, groups, options.format, context) {
    gemms_.check(stacks_.gate_up);
    gemms_.check(stacks_.down);
  }

  Gradients run() {
    backward_gate_up(backward_down());
    return found_;
  }

 private:
  Tensor preactivation() const {
    if (options_.preactivation) return *options_.preactivation;
    const Stacks stacks = stacks_.first_for(options_.format, context_);
    Tensor again = gemms_.scratch(stacks.preactivation_width());
    compute_preactivation(rows_in(first_format(weights_, options_.format), rows_, groups_, context_), stacks,
                          weights_.gate_up_bias, groups_, again, context_);
    return again;
  }

  // Returns the gradient of the preactivation.
  Tensor backward_down() {
    const std::int64_t capacity = grad_.shape[0];
    const int inner = stacks_.down.k();
    const int part_count = ceil_div(inner, kDotColumns);
    const Activation& activation = weights_.activation;
    const Tensor saved = preactivation();
    Tensor d_preactivation = gemms_.intermediate(stacks_.preactivation_width());
    std::optional<Tensor> intermediate, parts;
    if (wanted_.down) intermediate = gemms_.intermediate(inner);
    if (wanted_.weights && options_.weights)
      parts = context_.allocate({capacity, part_count}, DType::kFloat32, grad_.device);

    const auto part = [&](const Tensor& whole, int index) {
      return index == 0 || activation.gated() ? Matrix(columns_of(whole, index, activation)) : Matrix();
    };
    run_derivative(gemms_.input_gradient_problem(grad_, stacks_.down, wanted_.down_kept),
                   {activation, inner, part(saved, 0), part(saved, 1), Matrix(options_.weights),
                    part(d_preactivation, 0), part(d_preactivation, 1), Matrix(intermediate), Matrix(parts)},
                   context_);

    if (intermediate) found_.down = gemms_.of_weights(grad_, *intermediate, stacks_.down, wanted_.down_kept);
    if (wanted_.biases && weights_.down_bias)
      found_.down_bias = gemms_.of_bias(grad_, options_.weights, *weights_.down_bias);
    if (parts) {
      // A row's result is never needed: grad · (down · a + bias) is (downᵀ · grad) · a + grad · bias.
      found_.weights = context_.allocate({capacity}, DType::kFloat32, grad_.device);
      gemms_.passes().dot_rows({.width = static_cast<int>(grad_.shape[1]),
                                .part_count = part_count,
                                .b_by_group = true,
                                .a = weights_.down_bias ? Matrix(grad_) : Matrix(),
                                .b = Matrix(weights_.down_bias),
                                .parts = Matrix(parts),
                                .dots = Matrix(found_.weights)});
    }
    return d_preactivation;
  }

  void backward_gate_up(const Tensor& d_preactivation) {
    if (wanted_.biases && weights_.gate_up_bias)
      found_.gate_up_bias = gemms_.of_bias(d_preactivation, std::nullopt, *weights_.gate_up_bias);
    const Tensor d_gate = stacks_.up ? columns_of(d_preactivation, 0, weights_.activation) : d_preactivation;
    const auto d_up = [&] { return columns_of(d_preactivation, 1, weights_.activation); };
    if (wanted_.gate_up) {
      const Tensor rows = plain_rows(rows_, grad_.dtype, groups_, context_);
      found_.gate_up = gemms_.of_weights(d_gate, rows, stacks_.gate_up, wanted_.gate_up_kept);
      if (stacks_.up) found_.up = gemms_.of_weights(d_up(), rows, *stacks_.up, wanted_.up_kept);
    }
    if (!wanted_.rows) return;
    found_.rows = gemms_.of_rows(d_gate, stacks_.gate_up, wanted_.gate_up_kept);
    if (!stacks_.up) return;
    const Tensor by_up = gemms_.of_rows(d_up(), *stacks_.up, wanted_.up_kept);
    gemms_.passes().add_rows(Matrix(by_up), stacks_.up->k(), Matrix(found_.rows));
  }

  const Tensor& grad_;
  const Values& rows_;
  const Experts& weights_;
  const Groups& groups_;
  const ExpertsOptions& options_;
  const Wanted& wanted_;
  const Context& context_;
  Stacks stacks_;
  GemmGradients gemms_;
  Gradients found_;
};

}  // namespace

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
  const Kept& kept = wanted.gate_up_kept;
  check_kept("gate_up_kept", kept, weights, options.format);
  Gradients found;
  if (wanted.rows) found.rows = gemms.of_rows(grad, weights, kept);
  if (wanted.gate_up)
    found.gate_up = gemms.of_weights(grad, plain_rows(rows, grad.dtype, groups, context), weights, kept);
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
  return ExpertsBackward(grad, rows, weights, groups, options, wanted, context).run();
}

}  // namespace tokenyard
