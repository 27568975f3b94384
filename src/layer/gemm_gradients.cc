#include "layer/gemm_gradients.h"

#include "gemm/common/alignment.h"
#include "gemm/common/device_info.h"
#include "gemm/common/panels.h"
#include "gemm/select.h"

namespace tokenyard {
namespace {

// A transposed weight's gradient is transposed too. make(shape) gives a dense tensor.
template <class Make>
Tensor gradient_for(const Weights& w, Make make) {
  const bool is_transposed = w.format == Format::kPlain && w.data.strides[1] < w.data.strides[2];
  return is_transposed ? transposed(make({w.groups(), w.k(), w.n()})) : make({w.groups(), w.n(), w.k()});
}

using Shape = std::initializer_list<std::int64_t>;

WgradRows gathered_columns(const GatheredRows& gathered) {
  WgradRows columns(gathered.shape());
  columns.gathered = gathered;
  return columns;
}

}  // namespace

GemmGradients::GemmGradients(const Tensor& grad, const Groups& groups, Format format, const Context& context)
    : groups_(groups),
      context_(context),
      capacity_(grad.shape[0]),
      dtype_(grad.dtype),
      device_(grad.device),
      fp8_(format == Format::kFp8),
      passes_(make_passes(groups, capacity_, context)) {}

void GemmGradients::check(const Weights& w) const {
  if (w.format != Format::kPlain || w.data.dtype == dtype_) return;
  throw TypeError(text("grad is ", to_string(dtype_), " and a weight is ", to_string(w.data.dtype),
                       ", but a backward pass needs them to have one type."));
}

Tensor GemmGradients::scratch(std::int64_t width) const {
  return scratch_rows(Format::kPlain, dtype_, capacity_, width, device_, context_).data;
}

Tensor GemmGradients::intermediate(std::int64_t width) const {
  const DType type = intermediate_type(dtype_, device_);
  return scratch_rows(Format::kPlain, type, capacity_, width, device_, context_).data;
}

bool GemmGradients::takes_panels(const Trained& weight) const {
  return weight.w.groups() > 0 && wgrad_plan(weight).kernel == KernelKind::kHopperFp8;
}

std::optional<Operand> GemmGradients::quantized(RowInput& grad, const Trained& weight) const {
  if (!takes_panels(weight)) return std::nullopt;
  return quantize(grad, true);
}

WgradRows GemmGradients::columns_of(RowInput& input, bool is_grad, const Trained& weight) const {
  if (takes_panels(weight)) return quantize(input, false).columns;
  if (const auto gathered = input.gathered(); gathered && wgrad_plan(weight, gathered, is_grad).gathers_well)
    return gathered_columns(*gathered);
  return plain_rows(input.rows(), dtype_, groups_, context_);
}

GemmProblem GemmGradients::input_gradient_problem(const Values& grad, const Trained& weight) const {
  const auto& [w, kept] = weight;
  const Weights turned(kept.transposed ? *kept.transposed
                                       : transposed(w.format == Format::kPlain ? w.data : widened(w)));
  const Format format = format_for(weight);
  return {.rows = rows_in(format, grad, groups_, context_),
          .w = weights_for(format, turned, context_),
          .groups = groups_};
}

GemmProblem GemmGradients::derivative_problem(RowInput& grad, const Trained& weight,
                                              const Derivative& derivative) const {
  const auto gathered = format_for(weight) == Format::kPlain ? grad.gathered() : std::nullopt;
  GemmProblem problem = input_gradient_problem(gathered ? gathered->shape() : grad.rows(), weight);
  problem.gathered = gathered;
  if (gathered &&
      !select_kernel(problem, derivative, supported_device_info(device_, context_.sms)).gathers_well) {
    problem.gathered.reset();
    problem.rows = grad.rows();
  }
  return problem;
}

Tensor GemmGradients::of_rows(const Values& grad, const Trained& weight) const {
  GemmProblem problem = input_gradient_problem(grad, weight);
  problem.out = context_.allocate({capacity_, weight.w.k()}, dtype_, device_);
  run(problem, context_);
  return problem.out.data;
}

std::optional<Tensor> GemmGradients::of_weights(const WgradRows& grad, const WgradRows& rows,
                                                const Trained& weight,
                                                const std::optional<SlotSums>& sums) const {
  const std::optional<Tensor>& sum = weight.kept.sum;
  const Tensor out =
      sum ? *sum
          : gradient_for(weight.w, [&](Shape shape) { return context_.allocate(shape, dtype_, device_); });
  run(WgradProblem{grad, rows, groups_, out, sum.has_value(), format_for(weight), sums}, context_);
  return sum ? std::nullopt : std::optional(out);
}

std::optional<SlotSums> GemmGradients::slot_sums(const Gradients& found, const Tensor& slot_rows,
                                                 const Trained& weight) const {
  const std::int64_t tokens = slot_rows.shape[0], top_k = slot_rows.shape[1];
  if (!found.rows || !found.weights || top_k > SlotSums::kMaxTopK || weight.w.k() % 8 != 0 ||
      !sums_slots_well(wgrad_plan(weight), weight.w.n()))
    return std::nullopt;
  return SlotSums{slot_rows, *found.rows, *found.weights,
                  context_.allocate({tokens, weight.w.k()}, dtype_, device_),
                  context_.allocate({tokens, top_k}, DType::kFloat32, device_)};
}

Tensor GemmGradients::of_bias(const Tensor& grad, const std::optional<Tensor>& row_weights,
                              const Tensor& bias) const {
  Tensor out = context_.allocate({bias.shape[0], bias.shape[1]}, bias.dtype, device_);
  passes_->sum_groups(Matrix(grad), Matrix(row_weights), static_cast<int>(bias.shape[1]), Matrix(out));
  return out;
}

Format GemmGradients::format_for(const Trained& weight) const {
  return fp8_ && (weight.w.format == Format::kPlain || weight.kept.transposed) ? Format::kFp8
                                                                               : Format::kPlain;
}

KernelPlan GemmGradients::wgrad_plan(const Trained& weight, const std::optional<GatheredRows>& gathered,
                                     bool is_grad) const {
  const auto& [w, kept] = weight;
  const auto unallocated = [&](Shape shape) { return Tensor::dense(nullptr, shape, dtype_, device_); };
  WgradProblem problem{unallocated({capacity_, w.n()}),
                       unallocated({capacity_, w.k()}),
                       groups_,
                       kept.sum ? *kept.sum : gradient_for(w, unallocated),
                       kept.sum.has_value(),
                       format_for(weight)};
  if (gathered) (is_grad ? problem.left : problem.right) = gathered_columns(*gathered);
  return select_kernel(oriented(problem), supported_device_info(device_, context_.sms));
}

Operand GemmGradients::quantize(RowInput& input, bool with_rows) const {
  if (const auto& tokens = input.tokens(); tokens && can_quantize_operand(tokens->values))
    return quantize_operand(tokens->values, tokens->indices, dtype_, groups_, with_rows, context_);
  return quantize_operand(input.rows(), std::nullopt, dtype_, groups_, with_rows, context_);
}

// Quantised weights have their scales along k, but the input gradient sums along n. So they are widened.
Tensor GemmGradients::widened(const Weights& w) const {
  const std::int64_t rows = std::int64_t{w.groups()} * w.n();
  const Tensor lines = scratch_rows(Format::kPlain, dtype_, rows, w.k(), device_, context_).data;
  passes_->widen_weights(is_repacked(w) ? unpacked(w, context_) : w, Matrix(lines));
  return as_stack(lines, w.groups(), w.n());
}

}  // namespace tokenyard
