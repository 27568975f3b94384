// The one place where a kernel is chosen: select_kernel(problem, device) gives a KernelPlan.
//
// It is a pure function of shapes, strides, types and addresses. It reads no tensor's memory, asks CUDA
// nothing, allocates nothing and formats no text. So every call can afford it, and it is tested without a
// GPU. But for kSplitK, a GEMM's kernel never depends on the number of rows, only its tiles do, so a row's
// bits do not depend on the other rows.
#pragma once

#include "gemm/common/layer_problem.h"
#include "gemm/common/problem.h"
#include "gemm/common/wgrad.h"
#include "gemm/plan.h"
#include "tokenyard/explain.h"

namespace tokenyard {

// kUnfused means the GEMMs of unfuse_gate(), and then a pass that applies the activation.
KernelPlan select_kernel(const GemmProblem& problem, const DeviceInfo& device);

// A GEMM whose epilogue is an activation's derivative. kUnfused means the GEMM alone, and then a pass.
// Here and for a weight gradient, KernelPlan::gathers_well speaks of the problem's own gathered rows.
KernelPlan select_kernel(const GemmProblem& problem, const Derivative& derivative, const DeviceInfo& device);

KernelPlan select_kernel(const WgradProblem& problem, const DeviceInfo& device);

// Whether a weight gradient with this plan would hide a SlotSums. `other_width` is that of the operand that
// is not as wide as the sums.
bool sums_slots_well(const KernelPlan& plan, int other_width);

// A whole layer. kUnfused means the grouped GEMMs, each of which gets a plan of its own.
KernelPlan select_kernel(const LayerProblem& problem, const DeviceInfo& device);

}  // namespace tokenyard
