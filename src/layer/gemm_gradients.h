// The two gradients of each of one call's GEMMs. They share its groups, its format and the type of its
// `grad`.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "gemm/common/fp8_operands.h"
#include "gemm/common/gradient_passes.h"
#include "gemm/plan.h"
#include "layer/row_input.h"
#include "tokenyard/backward.h"

namespace tokenyard {

// A weight [groups, n, k], and what a trainer keeps for it.
struct Trained {
  const Weights& w;
  const Kept& kept;
};

class GemmGradients {
 public:
  // It takes only the capacity, the type and the device from `grad`.
  GemmGradients(const Tensor& grad, const Groups& groups, Format format, const Context& context);

  void check(const Weights& w) const;

  GradientPasses& passes() const { return *passes_; }

  Tensor scratch(std::int64_t width) const;

  // The same, for values that only another GEMM will read.
  Tensor intermediate(std::int64_t width) const;

  // Whether the weight's gradient takes operands that fp8_operands.h has made.
  bool takes_panels(const Trained& weight) const;

  // `grad` for both of the weight's gradients. It is nothing unless takes_panels().
  std::optional<Operand> quantized(RowInput& grad, const Trained& weight) const;

  // The gradient of the GEMM's result or else its rows, as the weight's gradient reads them fastest.
  WgradRows columns_of(RowInput& input, bool is_grad, const Trained& weight) const;

  // The GEMM that takes `grad` back through the weight. It has no `out` yet.
  GemmProblem input_gradient_problem(const Values& grad, const Trained& weight) const;

  // That GEMM for `derivative` as its epilogue. It gathers `grad` if its kernel does that well.
  GemmProblem derivative_problem(RowInput& grad, const Trained& weight, const Derivative& derivative) const;

  Tensor of_rows(const Values& grad, const Trained& weight) const;
  std::optional<Tensor> of_weights(const WgradRows& grad, const WgradRows& rows, const Trained& weight,
                                   const std::optional<SlotSums>& sums = {}) const;

  // For the gradients of the rows and their weights in `found`, if this weight's gradient can sum them.
  std::optional<SlotSums> slot_sums(const Gradients& found, const Tensor& slot_rows,
                                    const Trained& weight) const;

  Tensor of_bias(const Tensor& grad, const std::optional<Tensor>& row_weights, const Tensor& bias) const;

 private:
  Format format_for(const Trained& weight) const;

  // Of the weight's gradient, with that operand gathered.
  KernelPlan wgrad_plan(const Trained& weight, const std::optional<GatheredRows>& gathered = {},
                        bool is_grad = false) const;

  Operand quantize(RowInput& input, bool with_rows) const;
  Tensor widened(const Weights& w) const;

  const Groups& groups_;
  const Context& context_;
  std::int64_t capacity_;
  DType dtype_;
  Device device_;
  bool fp8_;
  std::unique_ptr<GradientPasses> passes_;
};

}  // namespace tokenyard
