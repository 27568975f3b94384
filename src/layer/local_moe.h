// The whole layer on one GPU, with no exchange. Up to 8 tokens with 16-bit weights have few_tokens.h. Any
// other call takes one of two ways to each slot's result, and then sums each token's.
//
// With a few rows an expert, reading the weights is all that need take time. So each GEMM finds its own rows,
// and splits k so that every SM reads: in stream_k/, or on Hopper in gemm/sm90/split_k/. With more, one
// kernel sorts the rows for the grouped GEMMs.
#pragma once

#include <optional>
#include <vector>

#include "gemm/common/layer_problem.h"
#include "gemm/plan.h"

namespace tokenyard {

// For a call whose plan has no dispatch. `bias` is as in combine.
Tensor local_moe(const LayerProblem& layer, const KernelPlan& plan, const std::vector<Tensor>& bias,
                 const std::optional<Tensor>& given_out, const Context& context);

// The two GEMMs as the kernels that find their own rows take them: slot s is row s of the intermediate and of
// `results`.
struct SlotGemms {
  Format row_format;
  DType type;           // Of the intermediate, and of rows that are multiplied in 16 bits.
  Matrix topk_weights;  // Set if the GEMMs apply them, as GemmProblem::large_weights_last says.
  GemmProblem first;
  GemmProblem second;

  SlotGemms(const LayerProblem& layer, const Tensor& results, const Context& context);
};

namespace stream_k {
// Fills `results` with a row for each slot.
void run_experts(const LayerProblem& layer, const KernelPlan& plan, const Tensor& results,
                 const Context& context);
}  // namespace stream_k

}  // namespace tokenyard
