// What the GPU's matrix products, and the passes around them, have in common.
#pragma once

#include "core/cuda/runtime.h"
#include "core/matrix.h"
#include "gemm/common/problem.h"
#include "gemm/common/tiles.h"
#include "gemm/common/wgrad.h"

namespace tokenyard::gpu {

// One of the two is the weight, and the other is 1.
TY_HD float early_factor(float weight) { return fabsf(weight) > 1.0F ? 1.0F : weight; }
TY_HD float late_factor(float weight) { return fabsf(weight) > 1.0F ? weight : 1.0F; }

// A product's kernel writes 16 bytes at a time, so `out` is aligned, and its rows are whole or padded.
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

  // The weight's two factors, for a kernel of type kType: see GemmProblem::large_weights_last.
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

// Whether `tensor` lies in contiguous lines along dimension `dim`, each starting on 16 bytes.
bool is_aligned_along(const Tensor& tensor, int dim);

// Whether quantised weights can be read 8 at a time.
inline bool in_vec8s(const WeightView& view, int k) {
  return has_vec8_rows(view.format, view.planes.of[kData], k) &&
         view.group_steps[kData] % (has_4_bits(view.format) ? 4 : 8) == 0;
}

// If the gate's and the up projection's columns alternate in memory, the two as one.
std::optional<Weights> interleaved_columns(const Weights& gate, const Weights& up);

// Whether TMA can step by this many bytes.
bool is_tma_stride(std::int64_t bytes);

// The problem's epilogue alone, on the gate's and the up projection's products.
void apply_gate(const Queue& queue, const GemmProblem& problem, const Tensor& gate, const Tensor& up);

}  // namespace tokenyard::gpu

// Each `run` takes aligned rows and an `out` as above, and `takes` says whether all else suits it.
namespace tokenyard::sm90 {
bool takes_fp8(const GemmProblem& problem);
void run_fp8(const GemmProblem& problem, const gpu::Queue& queue, const Context& context);

// Rows and `out` of one 16-bit type, with weights of that type or of 4 bits.
bool takes(const GemmProblem& problem);
void run(const GemmProblem& problem, const gpu::Queue& queue, const Context& context);

// Of the problems that `takes` takes, those whose `saved_gate` that `run` fills.
bool saves_preactivation(const GemmProblem& problem);

bool takes(const GemmProblem& problem, const Derivative& derivative);
void run(const GemmProblem& problem, const Derivative& derivative, const gpu::Queue& queue,
         const Context& context);

bool takes(const WgradProblem& problem);
void run(const WgradProblem& problem, const gpu::Queue& queue);
void run_fp8(const WgradProblem& problem, const gpu::Queue& queue, const Context& context);
}  // namespace tokenyard::sm90

// The same, with any weights at all.
namespace tokenyard::sm80 {
void run(const GemmProblem& problem, const gpu::Queue& queue);
void run(const WgradProblem& problem, const gpu::Queue& queue);
}  // namespace tokenyard::sm80
