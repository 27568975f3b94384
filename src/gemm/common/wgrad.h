// The weight gradient, after its arguments have been checked: out[g] (+)= Σ left[r] ⊗ right[r] over group g.
#pragma once

#include "tokenyard/gemm.h"

namespace tokenyard {

struct WgradProblem {
  Tensor left;   // [capacity, m]
  Tensor right;  // [capacity, n], of the same type.
  Groups groups;
  Tensor out;  // [groups, m, n], of that type or float32.
  bool accumulate = false;
};

// `format` is as in WgradOptions.
void run(WgradProblem problem, Format format, const Context& context);

namespace cpu {
void run(const WgradProblem& problem, const Context& context);
}
namespace gpu {
void run(const WgradProblem& problem, const Context& context);

// Returns false, having done nothing, if the tensor cores cannot do this in FP8.
bool run_fp8(const WgradProblem& problem, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
