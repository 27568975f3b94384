// Block-scaled FP8 rows, for a swap_ab kernel that has no registers for a second set of accumulators.
#pragma once

#include "gemm/common/cuda/args.h"

namespace tokenyard::sm90 {

// Column-major scratch in the shape of the rows' scales. Column b is what the accumulators are multiplied by
// before block b, which is the last block's scale over b's. Column 0 has the final block's scale instead.
Tensor scale_ratios(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                    const Context& context);

}  // namespace tokenyard::sm90
