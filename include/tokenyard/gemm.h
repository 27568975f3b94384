// One matrix product per group of rows, in one call.
#pragma once

#include <optional>

#include "tokenyard/context.h"
#include "tokenyard/quantize.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct GemmOptions {
  std::optional<Tensor> bias;      // [groups, n]
  std::optional<Tensor> out;       // Its rows in no group stay untouched.
  Format format = Format::kPlain;  // As in ExpertsOptions.
};

// out[r] = w[g] · rows[r] + bias[g] for each row r of group g.
// `rows` is [capacity, k], `w` is [groups, n, k] and the result is [capacity, n].
// Either may be quantised, with a leading dimension of groups on each of w's tensors. Rows meet kFp8Block
// weights as kFp8. Quantised rows give bfloat16, or the type of `out`.
Tensor grouped_gemm(const Values& rows, const Values& w, const Groups& groups,
                    const GemmOptions& options = {}, const Context& context = {});

struct WgradOptions {
  std::optional<Tensor> out;  // Of the type of `grad`, or float32.
  bool accumulate = false;    // Adds to `out`.

  // kFp8 first rounds both operands to FP8, with a power of two as the scale of each column of 128 rows.
  Format format = Format::kPlain;
};

// The gradient of grouped_gemm's weights: out[g] = Σ grad[r] ⊗ rows[r] over the rows r of group g, summed in
// float32 and in a fixed order. `grad` is [capacity, n], `rows` is [capacity, k] and the result is
// [groups, n, k]. An empty group gives zeros.
Tensor grouped_gemm_wgrad(const Tensor& grad, const Values& rows, const Groups& groups,
                          const WgradOptions& options = {}, const Context& context = {});

// Zeroes the rows of a matrix, or the entries of a vector, that are in no group.
void clear_unused_rows(const Tensor& rows, const Groups& groups, const Context& context = {});

}  // namespace tokenyard
