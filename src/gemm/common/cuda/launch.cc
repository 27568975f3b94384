// Carries out a KernelPlan on a GPU: the copies that it asks for, and then its kernel.
#include "gemm/common/cuda/args.h"
#include "gemm/common/cuda/with_sm90.h"
#include "gemm/common/layout.h"

namespace tokenyard::gpu {
namespace {

Tensor aligned_copy(const Values& rows, DType dtype, const Spans& groups, const Context& context) {
  const Values copy =
      scratch_rows(Format::kPlain, dtype, rows.data.shape[0], width_of(rows), rows.data.device, context);
  gpu::convert_rows(rows, copy, groups, context);
  return copy.data;
}

void round_to_fp8(const Tensor& rows, const Spans& groups, const Context& context) {
  const Values rounded =
      scratch_rows(Format::kFp8, rows.dtype, rows.shape[0], rows.shape[1], rows.device, context);
  gpu::convert_rows(rows, rounded, groups, context);
  gpu::convert_rows(rounded, rows, groups, context);
}

void launch(const GemmProblem& problem, const KernelPlan& plan, const Queue& queue, const Context& context) {
  if (plan.kernel == KernelKind::kUnfused) {
    const UnfusedGate parts = unfuse_gate(problem, context);
    tokenyard::run(parts.first, context);
    if (parts.second) tokenyard::run(*parts.second, context);
    apply_gate(queue, problem, parts.gate, parts.up);
  } else if (plan.kernel == KernelKind::kPortable) {
    sm80::launch(problem, plan, queue);
    tokenyard::zero_padding(problem, context);
  } else if constexpr (kWithSm90) {
    if (plan.kernel == KernelKind::kSplitK) return sm90::split_k::launch(problem, plan, queue);
    sm90::launch(problem, plan, queue, context);
    if (plan.round_result) round_to_fp8(problem.out.data, problem.groups, context);
  } else {
    refuse_sm90();
  }
}

}  // namespace

void run(const GemmProblem& problem, const KernelPlan& plan, const Context& context) {
  const OnDevice on(problem.rows.data.device);
  const Queue queue(problem.rows.data.device, context);
  if (!plan.rows_via_scratch) return launch(problem, plan, queue, context);
  GemmProblem aligned = problem;
  aligned.rows = aligned_copy(problem.rows, plan.scratch_type, problem.groups, context);
  launch(aligned, plan, queue, context);
}

void run(const GemmProblem& problem, const Derivative& derivative, const KernelPlan& plan,
         const Context& context) {
  const OnDevice on(problem.rows.data.device);
  if constexpr (kWithSm90) {
    sm90::launch(problem, derivative, plan, Queue(problem.rows.data.device, context), context);
  } else {
    refuse_sm90();
  }
}

void run(WgradProblem problem, const KernelPlan& plan, const Context& context) {
  const OnDevice on(problem.out.device);
  const Queue queue(problem.out.device, context);
  if (plan.copy_left) problem.left = aligned_copy(problem.left, problem.left.dtype, problem.groups, context);
  if (plan.copy_right)
    problem.right = aligned_copy(problem.right, problem.right.dtype, problem.groups, context);
  if constexpr (kWithSm90) {
    if (plan.kernel == KernelKind::kHopperFp8) return sm90::wgrad::launch_fp8(problem, plan, queue, context);
    if (plan.kernel == KernelKind::kHopper16Bit) return sm90::wgrad::launch_16_bit(problem, plan, queue);
  }
  sm80::launch(problem, queue);
}

}  // namespace tokenyard::gpu
