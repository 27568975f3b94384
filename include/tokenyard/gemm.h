// The grouped GEMM: one matrix multiplication for each group of rows, in one call.
#pragma once

#include <cstdint>
#include <optional>

#include "tokenyard/context.h"
#include "tokenyard/quantize.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct GemmOptions {
  std::optional<Tensor> bias;      // [groups, n]
  std::optional<Tensor> out;       // Its rows in no group stay untouched.
  Format format = Format::kPlain;  // As in ExpertsOptions.

  // float32 [capacity]: scales each row's result before it is rounded. Only grouped_gemm takes it.
  std::optional<Tensor> weights{};
};

// out[r] = w[g] · rows[r] + bias[g] for each row r of group g.
// `rows` is [capacity, k], `w` is [groups, n, k] and the result is [capacity, n].
// Either may be quantised, with a leading dimension of groups on each of w's tensors. Rows are quantised to
// kFp8 for kFp8Block weights, and to kFp8Row for kFp8Row ones. Quantised rows give bfloat16, or the type of
// `out`.
Tensor grouped_gemm(const Values& rows, const Values& w, const Groups& groups,
                    const GemmOptions& options = {}, const Context& context = {});

// Other libraries' ways to say which rows belong to which group. A group is cut to the rows that exist, which
// a GPU leaves for check() to throw, and an index that names no group counts as -1.
struct RowLayout {
  enum class Kind : std::uint8_t {
    kIndices,  // Each row's group, or -1. A block has its first row's group, up to its last row that has one.
    kEnds,     // Each group's end. It starts at the first block from the end of the group before.
    kMask,     // Each group's count. Group g starts at block g.
    kWhole,    // No values: one group has every row.
  };

  Kind kind = Kind::kWhole;
  Tensor values;                   // int32, on the rows' device.
  std::int64_t block = 1;          // In rows.
  bool zero_padding = false;       // Zeroes the result from each group's end to that of its block.
  std::int64_t expected_rows = 0;  // As in Groups.
};

// grouped_gemm, with the same bits. The GEMM reads the layout itself, and only kIndices takes a small
// kernel first. With kMask, the scales of `rows` may also be [groups, block, blocks], with any strides.
Tensor grouped_gemm_by_layout(const Values& rows, const Values& w, const RowLayout& layout,
                              const GemmOptions& options = {}, const Context& context = {});

// The groups of a layout of kEnds, and those that are packed from row 0.
Groups groups_from_ends(const Tensor& ends, std::int64_t block, std::int64_t capacity,
                        const Context& context = {});
Groups groups_from_counts(const Tensor& counts, const Context& context = {});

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
