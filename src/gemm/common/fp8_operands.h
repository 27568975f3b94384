// In FP8, a backward pass multiplies each gradient twice: quantised along its rows for the input gradient,
// and down its columns for the weight gradient. Where a plan has KernelKind::kHopperFp8, one kernel makes
// both.
#pragma once

#include "gemm/common/derivative.h"
#include "gemm/common/wgrad.h"
#include "gemm/plan.h"

namespace tokenyard {

// One matrix [capacity, width], as each of the two GEMMs takes it.
struct Operand {
  Values rows;
  WgradRows columns;
};

// What a Derivative stores. It has one gradient, or with `apart` those of the gate and of the up projection.
struct Derived {
  Operand gradients[2];
  WgradRows intermediate;
};

// Whether the pass reads `from` as it is. It widens kFp8 rows to `dtype` on the way. Others are copied first.
bool can_quantize_operand(const Values& from);

// Row r is row indices[r] of `from`, which needs can_quantize_operand(), or without them row r. `rows` is
// made only `with_rows`, and from plain values.
Operand quantize_operand(const Values& from, const std::optional<Tensor>& indices, DType dtype,
                         const Groups& groups, bool with_rows, const Context& context);

// It reads none of the derivative's outputs.
bool can_differentiate_to_fp8(const Derivative& derivative);

// The GEMM `problem`, which has no `out`, with an epilogue that applies `derivative` and quantises as
// quantize_operand does. Of `derivative`'s outputs, it writes only the dots. It is nothing if no kernel can.
std::optional<Derived> differentiate_to_fp8(GemmProblem problem, const Derivative& derivative, bool apart,
                                            const Context& context);

namespace sm90 {
Derived differentiate_to_fp8(const GemmProblem& problem, const Derivative& derivative, bool apart,
                             const KernelPlan& plan, const Context& context);
}

namespace sm90::wgrad {
Operand quantize_operand(const Values& from, const std::optional<Tensor>& indices, DType dtype,
                         const Groups& groups, bool with_rows, const Context& context);
}  // namespace sm90::wgrad

}  // namespace tokenyard
