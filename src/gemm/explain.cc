// The explain functions of the grouped GEMM. The layer's are in layer/explain.cc.
#include "tokenyard/explain.h"

#include "gemm/dry_run.h"
#include "gemm/select.h"

namespace tokenyard {

std::vector<KernelChoice> explain_grouped_gemm(const Values& rows, const Values& w, const Groups& groups,
                                               const GemmOptions& options, const ExplainOptions& on) {
  require_same_kind(rows.data.device, on.device);
  check_row_shapes(rows);
  check_group_shapes(groups, rows.data.device);
  check_operands(rows, w, groups.counts.shape[0], options);
  const DryRun dry(on);
  const Tensor out = checked_output(rows, w, options, dry.context());
  dry.gemm("gemm", make_gemm_problem(rows, w, groups, options, out, dry));
  return dry.choices();
}

std::vector<KernelChoice> explain_grouped_gemm_wgrad(const Tensor& grad, const Values& rows,
                                                     const Groups& groups, const WgradOptions& options,
                                                     const ExplainOptions& on) {
  require_same_kind(rows.data.device, on.device);
  check_row_shapes(rows);
  check_group_shapes(groups, rows.data.device);
  check_wgrad_operands(grad, rows, groups, options);
  const DryRun dry(on);
  const WgradProblem problem = oriented(make_wgrad_problem(grad, rows, groups, options, dry));
  if (problem.out.elements() == 0) return {};
  const KernelPlan plan = select_kernel(problem, on.device);
  dry.add("wgrad", plan, problem.out);
  if (plan.kernel == KernelKind::kHopperFp8)
    dry.choices().back().passes.emplace_back("transpose and quantise both operands");
  return dry.choices();
}

}  // namespace tokenyard
