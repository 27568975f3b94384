// A grouped GEMM with its epilogue, after its arguments have been checked:
//
//   out[r] = row_weights[r] × activation(w[g] · rows[r] + bias[g], up[g] · rows[r] + up_bias[g])
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/checks.h"
#include "gemm/common/derivative.h"
#include "gemm/common/rows.h"
#include "gemm/common/weights.h"
#include "tokenyard/activation.h"
#include "tokenyard/gemm.h"

namespace tokenyard {

// Programmatic dependent launch, for two GEMMs that are queued one straight after the other on the same
// groups. The secondary starts while the primary ends, and loads its first weights meanwhile.
enum class PdlRole : std::uint8_t { kNone, kPrimary, kSecondary };

// What those two share.
struct GemmChain {
  // int32 zeros: each GEMM's tile counter, and then the primary's progress in each group. If the caller gives
  // none, the primary makes them if it needs a tile counter.
  Tensor counters;
  static constexpr std::int64_t kTileCounters = 2;

  // The secondary may start on a group as soon as the primary has finished that. So nothing runs between
  // them, and it writes no other group's rows of the primary.
  bool overlaps = false;
  unsigned progress_a_row = 0;  // The primary sets it.

  bool starts_next_kernel = false;  // The kernel after the secondary may start early too.
};

// Rows that are not copied into their groups: row r is row indices[r] of `source`. Their scales are.
struct GatheredRows {
  static constexpr std::int64_t kMaxBytes = std::int64_t{16} << 32;

  Tensor source;   // Aligned, and within kMaxBytes.
  Tensor indices;  // int32 [capacity]

  // A tensor that has the rows' shape and type, but not their values.
  Tensor shape() const {
    Tensor rows = source;
    rows.shape[0] = indices.shape[0];
    return rows;
  }
};

struct GemmProblem {
  Values rows;                // [capacity, k]
  Weights w;                  // [groups, n, k]
  std::optional<Weights> up;  // Like w, and in its format. Set if the activation is gated.
  std::optional<Tensor> bias, up_bias;
  std::optional<Activation> activation;
  std::optional<Tensor> row_weights;
  bool weigh_bias_only = false;  // An earlier GEMM has applied the row weights to these rows.

  // For two GPU GEMMs with float16 rows between them, which a row weight above 1 could overflow. The first
  // leaves such a weight out, and the second applies it to its result.
  bool large_weights_last = false;

  Spans groups;
  Values out;               // [capacity, n]
  bool padded_out = false;  // It comes from scratch_rows, so its padding may be written.

  // `out` is 16-bit, but receives what quantising to kFp8 would leave. Only if KernelPlan::can_round_to_fp8.
  bool round_to_fp8 = false;

  // Plain rows are quantised to this as they are loaded. Only for KernelKind::kSplitK.
  Format round_rows_to = Format::kPlain;

  PdlRole pdl_role = PdlRole::kNone;
  GemmChain* chain = nullptr;

  std::optional<GatheredRows> gathered;  // In place of rows.data. Only if KernelPlan::gathers_well.

  // [capacity, n] each. They receive the preactivation. Only if KernelPlan::can_save_preactivation.
  std::optional<Tensor> saved_gate, saved_up;

  bool zero_padding = false;  // As in RowLayout. Only with no activation, and a plain `out`.

  // For code that takes two halves of weights whether or not there is a gate.
  const Weights& up_or_w() const { return up ? *up : w; }
};

inline bool is_empty(const GemmProblem& problem) {
  return problem.out.data.elements() == 0 || problem.groups.counts.elements() == 0;
}

// A gated problem as one or two GEMMs with no epilogue, which leave `gate` and `up` in scratch memory.
struct UnfusedGate {
  GemmProblem first;
  std::optional<GemmProblem> second;
  Tensor gate, up;
};

UnfusedGate unfuse_gate(const GemmProblem& problem, const Context& context);

// A bias, on the device of `rows`. It has the type of plain rows, or is float32.
void check_bias(std::string_view name, const std::optional<Tensor>& bias, const Values& rows,
                std::initializer_list<Dim> dims);

void check_row_weights(const std::optional<Tensor>& weights, std::int64_t capacity, Device device);

// That no two groups write one row. A GPU would need a launch to find out, so only the CPU checks.
void check_writers(const Groups& groups, std::int64_t capacity, const Context& context);

// All but options.out.
void check_gemm(const Values& rows, const Values& w, const Groups& groups, const GemmOptions& options,
                const Context& context);

// Of those, all but the rows, the groups and the context.
void check_operands(const Values& rows, const Values& w, std::int64_t groups, const GemmOptions& options);

// The two steps of a grouped_gemm between its checks and run().
Tensor checked_output(const Values& rows, const Values& w, const GemmOptions& options,
                      const Context& context);
GemmProblem make_gemm_problem(const Values& rows, const Values& w, const Spans& groups,
                              const GemmOptions& options, const Tensor& out, const Launcher& launcher);

// `out` once it is checked, or a new tensor.
Tensor gemm_output(const Values& rows, Dim width, const std::optional<Tensor>& out, const Context& context);

void run(const GemmProblem& problem, const Context& context);

// Takes the problem's result, which is not stored, as the gradient of an activation's result. `problem` has
// no epilogue and no `out`.
void run_derivative(GemmProblem problem, const Derivative& derivative, const Context& context);

namespace cpu {
void run(const GemmProblem& problem, const Context& context);
}
namespace gpu {
void run(const GemmProblem& problem, const KernelPlan& plan, const Context& context);
void run(const GemmProblem& problem, const Derivative& derivative, const KernelPlan& plan,
         const Context& context);
}  // namespace gpu

}  // namespace tokenyard
