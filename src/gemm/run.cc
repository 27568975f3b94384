// Runs a checked problem: asks select_kernel() for a plan, and hands that to its back end.
#include "gemm/common/alignment.h"
#include "gemm/common/device_info.h"
#include "gemm/common/gradient_passes.h"
#include "gemm/common/layout.h"
#include "gemm/common/panels.h"
#include "gemm/fallback_log.h"
#include "gemm/select.h"

namespace tokenyard {
namespace {

// For an `out` that the kernel cannot write.
void run_via_scratch(const KernelPlan& plan, const GemmProblem& problem, const Context& context) {
  const Tensor& out = problem.out.data;
  GemmProblem plain = problem;
  plain.out =
      scratch_rows(Format::kPlain, plan.scratch_type, out.shape[0], problem.w.n(), out.device, context);
  plain.padded_out = true;
  plain.zero_padding = false;
  run(plain, context);
#ifdef TOKENYARD_CUDA
  if (plan.tiles.pdl_role == PdlRole::kPrimary)
    return gpu::convert_rows(plain.out, problem.out, problem.groups, context, true);
#endif
  convert_rows(plain.out, problem.out, problem.groups, context);
  zero_padding(problem, context);
}

void launch(const GemmProblem& problem, [[maybe_unused]] const KernelPlan& plan, const Context& context) {
#ifdef TOKENYARD_CUDA
  if (plan.kernel != KernelKind::kCpu) return gpu::run(problem, plan, context);
#endif
  cpu::run(problem, context);
}

GemmProblem with_unpacked_weights(GemmProblem problem, const Context& context) {
  problem.w = unpacked(problem.w, context);
  if (problem.up) problem.up = unpacked(*problem.up, context);
  return problem;
}

Tensor rounded_to_fp8(const Tensor& rows, const Groups& groups, const Context& context) {
  Tensor to =
      scratch_rows(Format::kPlain, rows.dtype, rows.shape[0], rows.shape[1], rows.device, context).data;
  make_passes(groups, rows.shape[0], context)
      ->round_columns(Matrix(rows), static_cast<int>(rows.shape[1]), Matrix(to));
  return to;
}

}  // namespace

void run(const GemmProblem& problem, const Context& context) {
  if (is_empty(problem)) return;
  const DeviceInfo device = supported_device_info(problem.rows.data.device, context.sms);
  const KernelPlan plan = select_kernel(problem, device);
  if (plan.result_via_scratch) return run_via_scratch(plan, problem, context);
  FallbackLog::of_process().note(plan, device, problem.w.data);
  if (plan.weights_via_scratch) return launch(with_unpacked_weights(problem, context), plan, context);
  launch(problem, plan, context);
}

void run_derivative(GemmProblem problem, const Derivative& derivative, const Context& context) {
  const Tensor& rows = problem.rows.data;
  if (rows.shape[0] == 0 || problem.groups.counts.elements() == 0) return;
#ifdef TOKENYARD_CUDA
  const KernelPlan plan = select_kernel(problem, derivative, supported_device_info(rows.device, context.sms));
  if (plan.kernel != KernelKind::kUnfused) return gpu::run(problem, derivative, plan, context);
#endif
  const DType type = intermediate_type(derivative.gate.dtype, rows.device);
  problem.out = scratch_rows(Format::kPlain, type, rows.shape[0], problem.w.n(), rows.device, context);
  problem.padded_out = true;
  run(problem, context);
  make_passes(problem.groups, rows.shape[0], context)->differentiate(Matrix(problem.out.data), derivative);
}

void run(WgradProblem problem, const Context& context) {
  if (problem.out.elements() == 0) return;
  problem = oriented(std::move(problem));
  const DeviceInfo device = supported_device_info(problem.out.device, context.sms);
  const KernelPlan plan = select_kernel(problem, device);
  FallbackLog::of_process().note(plan, device, problem.out);
  if (plan.round_operands) {
    problem.left = rounded_to_fp8(problem.left, problem.groups, context);
    problem.right = rounded_to_fp8(problem.right, problem.groups, context);
  }
#ifdef TOKENYARD_CUDA
  if (plan.kernel != KernelKind::kCpu) return gpu::run(std::move(problem), plan, context);
#endif
  cpu::run(problem, context);
}

UnfusedGate unfuse_gate(const GemmProblem& problem, const Context& context) {
  const Tensor& rows = problem.rows.data;
  const std::int64_t n = problem.w.n();
  const std::int64_t half = round_up<std::int64_t>(n, 8);
  const Tensor both = context.allocate({rows.shape[0], 2 * half}, rows.dtype, rows.device);
  const auto gemm = [&](const Weights& w, const Tensor& out) {
    return GemmProblem{.rows = rows, .w = w, .groups = problem.groups, .out = out, .padded_out = true};
  };
  if (const auto whole = interleaved_columns(problem.w, problem.up_or_w())) {
    return {.first = gemm(*whole, both.slice(1, 0, 2 * n)),
            .gate = both.slice(1, 0, n, 2),
            .up = both.slice(1, 1, n, 2)};
  }
  const Tensor gate = both.slice(1, 0, n);
  const Tensor up = both.slice(1, half, n);
  return {gemm(problem.w, gate), gemm(problem.up_or_w(), up), gate, up};
}

}  // namespace tokenyard
