// What the GPU's GEMM kernels, and the passes around them, have in common.
#pragma once

#include "core/cuda/runtime.h"
#include "core/matrix.h"
#include "gemm/common/problem.h"
#include "gemm/common/tiles.h"
#include "gemm/common/wgrad.h"
#include "gemm/plan.h"

namespace tokenyard::gpu {

// A row's weight as two factors, for GemmProblem::large_weights_last. One is the weight, and the other is 1.
TY_HD float early_factor(float weight) { return fabsf(weight) > 1.0F ? 1.0F : weight; }
TY_HD float late_factor(float weight) { return fabsf(weight) > 1.0F ? weight : 1.0F; }

// Of a kernel's input and output types, the one with less range, which decides whether weights are so split.
TY_HD constexpr DType narrower_type(DType in, DType out) { return in == DType::kFloat16 ? in : out; }

// A GEMM kernel writes 16 bytes at a time, so `out` is aligned, and its rows are whole or padded.
struct EpilogueArgs {
  int n = 0;
  bool activated = false;
  bool gated = false;
  bool weigh_bias_only = false;
  bool zero_padding = false;
  bool large_weights_last = false;
  Activation activation;
  Matrix out;
  Matrix out_scales;
  Matrix row_weights;
  Matrix bias[2];  // The gate's and the up projection's. With no gate, only the first is used.

  EpilogueArgs() = default;
  explicit EpilogueArgs(const GemmProblem& problem)
      : n(problem.w.n()),
        activated(problem.activation.has_value()),
        gated(problem.up.has_value()),
        weigh_bias_only(problem.weigh_bias_only),
        zero_padding(problem.zero_padding),
        large_weights_last(problem.large_weights_last),
        activation(problem.activation.value_or(Activation{})),
        out(problem.out.data),
        out_scales(problem.out.scales),
        row_weights(problem.row_weights),
        bias{Matrix(problem.bias), Matrix(problem.up_bias)} {}

  TY_HD bool weighs_results() const { return row_weights && !weigh_bias_only; }
  TY_HD bool weighs_bias() const { return row_weights && weigh_bias_only; }
  TY_HD float weight_of(int row) const { return row_weights.row(row).at<float>(0); }

  // The weight's two factors, for a kernel whose narrower_type() is kType.
  template <DType kType>
  TY_HD float early_part(float weight) const {
    return kType == DType::kFloat16 && large_weights_last ? early_factor(weight) : weight;
  }
  template <DType kType>
  TY_HD float early_weight_of(int row) const {
    return early_part<kType>(weight_of(row));
  }
  TY_HD float late_weight_of(int row) const { return late_factor(weight_of(row)); }

  template <DType kType>
  TY_HD bool weighs_late() const {
    return kType == DType::kFloat16 && large_weights_last && weigh_bias_only;
  }
};

// The problem's epilogue as a pass of its own, on the two halves of the preactivation.
void apply_gate(const Queue& queue, const GemmProblem& problem, const Tensor& gate, const Tensor& up);

}  // namespace tokenyard::gpu

// Each generation of GPU launches the plans that name its kernels. The plan's passes have run already, so the
// rows and `out` are aligned.
namespace tokenyard::sm90 {
void launch(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
            const Context& context);
void launch(const GemmProblem& problem, const Derivative& derivative, const KernelPlan& plan,
            const gpu::Queue& queue, const Context& context);

namespace split_k {
// In place of a GEMM's groups and row weights: slot s goes to expert ids[s], and is row s of the result. A
// primary GEMM's rows are then the tokens.
struct Slots {
  Tensor ids;
  Matrix weights;
};

void launch(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue);
void launch(const GemmProblem& problem, const Slots& slots, const KernelPlan& plan, const gpu::Queue& queue);
}  // namespace split_k

namespace wgrad {
void launch_16_bit(const WgradProblem& problem, const KernelPlan& plan, const gpu::Queue& queue);
void launch_fp8(const WgradProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                const Context& context);
}  // namespace wgrad
}  // namespace tokenyard::sm90

namespace tokenyard::sm80 {
void launch(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue);
void launch(const WgradProblem& problem, const gpu::Queue& queue);
}  // namespace tokenyard::sm80
