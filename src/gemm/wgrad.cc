#include "gemm/common/wgrad.h"

#include <utility>

#include "core/trace.h"
#include "gemm/common/gradient_passes.h"
#include "gemm/common/rows.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

Tensor rounded_to_fp8(const Tensor& rows, const Groups& groups, const Context& context) {
  Tensor to =
      scratch_rows(Format::kPlain, rows.dtype, rows.shape[0], rows.shape[1], rows.device, context).data;
  make_passes(groups, rows.shape[0], context)
      ->round_columns(Matrix(rows), static_cast<int>(rows.shape[1]), Matrix(to));
  return to;
}

}  // namespace

void run(WgradProblem problem, Format format, const Context& context) {
  if (problem.out.elements() == 0) return;
  if (problem.out.strides[1] == 1 && problem.out.strides[2] != 1) {
    std::swap(problem.left, problem.right);
    problem.out = transposed(problem.out);
  }
  if (format == Format::kFp8) {
#ifdef TOKENYARD_CUDA
    if (problem.out.device.is_cuda() && gpu::run_fp8(problem, context)) return;
#endif
    problem.left = rounded_to_fp8(problem.left, problem.groups, context);
    problem.right = rounded_to_fp8(problem.right, problem.groups, context);
  }
#ifdef TOKENYARD_CUDA
  if (problem.out.device.is_cuda()) return gpu::run(problem, context);
#endif
  cpu::run(problem, context);
}

Tensor grouped_gemm_wgrad(const Tensor& grad, const Values& rows, const Groups& groups,
                          const WgradOptions& options, const Context& context) {
  const Traced range("tokenyard grouped_gemm_wgrad");
  check_rows(rows, groups, context);
  const Device device = rows.data.device;
  require_tensor("grad", grad, device, {{"capacity", rows.data.shape[0]}, {"n"}});
  require_range("n, the width of grad,", grad.shape[1], 1, std::int64_t{2} * kMaxWidth);
  rows.format == Format::kPlain ? require_dtype("grad", grad, {rows.data.dtype})
                                : require_values("grad", grad);
  if (options.format != Format::kPlain && options.format != Format::kFp8)
    throw ValueError(
        text("format is ", to_string(options.format), ", but a weight gradient takes None or 'fp8'."));
  if (options.accumulate && !options.out)
    throw ValueError("accumulate is set, but there is no out to add to.");

  const std::int64_t count = groups.counts.shape[0];
  if (options.out) {
    if (options.out->dtype != grad.dtype) require_dtype("out", *options.out, {DType::kFloat32, grad.dtype});
    require_output(*options.out, {.dtype = options.out->dtype, .device = device},
                   {{"groups", count}, {"n", grad.shape[1]}, {"k", width_of(rows)}});
  }
  // Each row is quantised once, as part of one group.
  if (options.format == Format::kFp8) check_disjoint(groups, grad.shape[0], context);
  Tensor out = options.out ? *options.out
                           : context.allocate({count, grad.shape[1], width_of(rows)}, grad.dtype, device);
  run({grad, plain_rows(rows, grad.dtype, groups, context), groups, out, options.accumulate}, options.format,
      context);
  return out;
}

}  // namespace tokenyard
