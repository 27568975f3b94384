// One matrix product per group of rows, in one call.
#pragma once

#include <optional>

#include "tokenyard/context.h"
#include "tokenyard/quantize.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct GemmOptions {
  std::optional<Tensor> bias;  // [groups, n]
  std::optional<Tensor> out;   // Its rows in no group stay untouched.
};

// out[r] = w[g] · rows[r] + bias[g] for each row r of group g.
// `rows` is [capacity, k], `w` is [groups, n, k] and the result is [capacity, n].
// Either may be quantised, with a leading dimension of groups on each of w's tensors. Rows meet kFp8Block
// weights as kFp8. Quantised rows give bfloat16, or the type of `out`.
Tensor grouped_gemm(const Values& rows, const Values& w, const Groups& groups,
                    const GemmOptions& options = {}, const Context& context = {});

}  // namespace tokenyard
