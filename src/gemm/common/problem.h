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

// A product's place among two that are queued one straight after the other, on the same groups.
enum class PdlRole : std::uint8_t { kNone, kPrimary, kSecondary };

struct GemmProblem {
  Values rows;                // [capacity, k]
  Weights w;                  // [groups, n, k]
  std::optional<Weights> up;  // Like w, and in its format. Set if the activation is gated.
  std::optional<Tensor> bias, up_bias;
  std::optional<Activation> activation;
  std::optional<Tensor> row_weights;
  bool weigh_bias_only = false;  // The rows have had their weights already.

  // For two GPU products with float16 rows between them, which a weight above 1 could overflow. The first
  // leaves such a weight out, and the second applies it to its result.
  bool large_weights_last = false;

  Spans groups;
  Values out;               // [capacity, n]
  bool padded_out = false;  // It comes from scratch_rows, so its padding may be written.
  bool round_to_fp8 =
      false;  // It receives what quantising to kFp8 would leave. Only if rounds_to_fp8() agrees.
  PdlRole pdl_role = PdlRole::kNone;
  Tensor* shared_counters = nullptr;  // For the first of the two to leave something for the second.

  // [capacity, n] each. They receive the activation's two arguments. Set them only if saves_preactivation()
  // agrees.
  std::optional<Tensor> saved_gate, saved_up;

  bool zero_padding = false;  // As in RowLayout. Only with no activation, and a plain `out`.
};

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
                              const GemmOptions& options, const Tensor& out, const Context& context);

// `out` once it is checked, or a new tensor.
Tensor gemm_output(const Values& rows, Dim width, const std::optional<Tensor>& out, const Context& context);

void run(const GemmProblem& problem, const Context& context);

// Whether run() can fill the problem's `saved_gate` on its way.
bool saves_preactivation(const GemmProblem& problem, const Context& context);

// Whether run() can round its result to kFp8 while it stores it in 16 bits.
bool rounds_to_fp8(const GemmProblem& problem, const Context& context);

// Takes the problem's result, which is not stored, as the gradient of an activation's result. `problem` has
// no epilogue and no `out`.
void run_derivative(GemmProblem problem, const Derivative& derivative, const Context& context);

// For an `out` that the back end cannot write: the result goes to plain scratch rows first.
void run_via_scratch(DType dtype, const GemmProblem& problem, const Context& context);

namespace cpu {
void run(const GemmProblem& problem, const Context& context);
}
namespace gpu {
void run(const GemmProblem& problem, const Context& context);
bool saves_preactivation(const GemmProblem& problem, const Context& context);

bool rounds_to_fp8(const GemmProblem& problem, const Context& context);

// Returns false, having done nothing, if it has no fused kernel for this.
bool run_derivative(const GemmProblem& problem, const Derivative& derivative, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
