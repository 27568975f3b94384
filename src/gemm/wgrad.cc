#include "gemm/common/wgrad.h"

#include <utility>

#include "core/trace.h"
#include "gemm/common/rows.h"
#include "gemm/common/weights.h"
#include "tokenyard/limits.h"

namespace tokenyard {

WgradProblem oriented(WgradProblem problem) {
  if (problem.out.strides[1] == 1 && problem.out.strides[2] != 1) {
    std::swap(problem.left, problem.right);
    problem.out = transposed(problem.out);
  }
  return problem;
}

void check_wgrad_operands(const Tensor& grad, const Values& rows, const Groups& groups,
                          const WgradOptions& options) {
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

  if (!options.out) return;
  if (options.out->dtype != grad.dtype) require_dtype("out", *options.out, {DType::kFloat32, grad.dtype});
  require_output(*options.out, {.dtype = options.out->dtype, .device = device},
                 {{"groups", groups.counts.shape[0]}, {"n", grad.shape[1]}, {"k", width_of(rows)}});
}

WgradProblem make_wgrad_problem(const Tensor& grad, const Values& rows, const Groups& groups,
                                const WgradOptions& options, const Launcher& launcher) {
  const Tensor out =
      options.out ? *options.out
                  : launcher.context().allocate({groups.counts.shape[0], grad.shape[1], width_of(rows)},
                                                grad.dtype, grad.device);
  return {grad,          plain_rows(rows, grad.dtype, groups, launcher), groups, out, options.accumulate,
          options.format};
}

Tensor grouped_gemm_wgrad(const Tensor& grad, const Values& rows, const Groups& groups,
                          const WgradOptions& options, const Context& context) {
  const Traced range("tokenyard grouped_gemm_wgrad");
  check_rows(rows, groups, context);
  check_wgrad_operands(grad, rows, groups, options);
  // Each row is quantised once, as part of one group.
  if (options.format == Format::kFp8) check_disjoint(groups, grad.shape[0], context);
  WgradProblem problem = make_wgrad_problem(grad, rows, groups, options, context);
  Tensor out = problem.out;
  run(std::move(problem), context);
  return out;
}

}  // namespace tokenyard
