// The weight gradient, after its arguments have been checked: out[g] (+)= Σ left[r] ⊗ right[r] over group g.
#pragma once

#include <optional>
#include <utility>

#include "gemm/common/launcher.h"
#include "gemm/common/problem.h"
#include "tokenyard/gemm.h"

namespace tokenyard {

// One operand. With either of these two, the tensor gives only its shape and type.
struct WgradRows : Tensor {
  WgradRows() = default;
  WgradRows(Tensor rows) : Tensor(std::move(rows)) {}

  std::optional<GatheredRows> gathered;  // For at most one operand, and only if KernelPlan::gathers_well.
  Tensor panels;                         // As fp8_operands.h makes them. Only for KernelKind::kHopperFp8.
};

// On one rank, dispatch's backward only reads memory, and a weight gradient leaves most of its bandwidth
// unused. So that kernel's spare warps can do it:
//
//   out[t] = Σ rows[slot_rows[t, k]]      slot_values[t, k] = values[slot_rows[t, k]]
struct SlotSums {
  static constexpr int kMaxTopK = 32;

  // In place of a row. All of a poisoned token's results are NaN.
  static constexpr int kNone = -1;
  static constexpr int kPoisoned = -2;

  // All are dense, and the rows' width is a multiple of 8.
  Tensor slot_rows;    // int32 [tokens, top_k]
  Tensor rows;         // [capacity, width], of the operands' type.
  Tensor values;       // float32 [capacity]
  Tensor out;          // [tokens, width]
  Tensor slot_values;  // float32 [tokens, top_k]
};

struct WgradProblem {
  WgradRows left;   // [capacity, m]
  WgradRows right;  // [capacity, n], of the same type.
  Groups groups;
  Tensor out;  // [groups, m, n], of that type or float32.
  bool accumulate = false;
  Format format = Format::kPlain;  // As in WgradOptions.
  std::optional<SlotSums> sums{};  // Only if sums_slots_well().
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
