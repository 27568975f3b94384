// The weight gradient, after its arguments have been checked: out[g] (+)= Σ left[r] ⊗ right[r] over group g.
#pragma once

#include "gemm/common/launcher.h"
#include "tokenyard/gemm.h"

namespace tokenyard {

struct WgradProblem {
  Tensor left;   // [capacity, m]
  Tensor right;  // [capacity, n], of the same type.
  Groups groups;
  Tensor out;  // [groups, m, n], of that type or float32.
  bool accumulate = false;
  Format format = Format::kPlain;  // As in WgradOptions.
};

// All of grouped_gemm_wgrad's checks but those of the rows and the groups.
void check_wgrad_operands(const Tensor& grad, const Values& rows, const Groups& groups,
                          const WgradOptions& options);

WgradProblem make_wgrad_problem(const Tensor& grad, const Values& rows, const Groups& groups,
                                const WgradOptions& options, const Launcher& launcher);

// The same problem, with its operands swapped if that makes the rows of `out` contiguous.
WgradProblem oriented(WgradProblem problem);

void run(WgradProblem problem, const Context& context);

namespace cpu {
void run(const WgradProblem& problem, const Context& context);
}
namespace gpu {
void run(WgradProblem problem, const KernelPlan& plan, const Context& context);
}

}  // namespace tokenyard
