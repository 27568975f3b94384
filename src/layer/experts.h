// What the experts' forward and backward passes share.
#pragma once

#include <cstdint>
#include <optional>

#include "gemm/common/problem.h"
#include "tokenyard/layer.h"

namespace tokenyard {

// One call's weights, as the GEMMs take them.
struct Stacks {
  Weights gate_up;
  std::optional<Weights> up;
  Weights down;

  explicit Stacks(const Experts& experts);

  // With the first GEMM's weights as weights_for() gives them.
  Stacks first_for(Format format, const Launcher& launcher) const;

  // Gate and up together.
  int preactivation_width() const { return gate_up.n() * (up ? 2 : 1); }
};

// Checks the weights and `format` against `rows`, or the tokens that they will be made from.
void check_stacks(const Experts& weights, std::int64_t count, const Values& rows, Format format);

// The same for a layer's shared expert, if it has one.
void check_shared_expert(const Experts* shared, const Tensor& x, Format format);

void require_named_activation(const Experts& weights);

// options.weights and options.preactivation, which must have type `dtype`.
void check_row_options(const Experts& weights, const ExpertsOptions& options, std::int64_t capacity,
                       DType dtype, Device device);

// All that, with the rows and the groups.
void check_inputs(const Values& rows, const Experts& weights, const Groups& groups,
                  const ExpertsOptions& options, DType dtype, const Context& context);

// The two GEMMs of `experts`, once its arguments have been checked. A caller may change them before they run.
// `out` may be `rows`: the first GEMM has finished with a row before the second writes it.
class ExpertGemms {
 public:
  // It launches any passes that convert the rows or the weights, and keeps references to its arguments.
  ExpertGemms(const Values& rows, const Experts& weights, const Spans& groups, const ExpertsOptions& options,
              const Tensor& out, const Launcher& launcher);
  ExpertGemms(const ExpertGemms&) = delete;
  ExpertGemms& operator=(const ExpertGemms&) = delete;

  // If a pass would widen the first GEMM's quantised rows to the type of `rows`, it takes those instead and
  // returns true. The caller then fills them with the values that the quantised ones would have.
  bool take_rounded_rows(const Tensor& rows);

  // If the first GEMM's kernel can gather its rows while it saves the preactivation, this has it read
  // `tokens` and returns true. The caller then gives first.gathered its indices.
  bool gather_from(const Tensor& tokens);

  void run();

  GemmProblem first;
  GemmProblem second;
  GemmChain chain;

 private:
  const Experts& weights_;
  const ExpertsOptions& options_;
  const Launcher& launcher_;
  Stacks given_;
  Stacks stacks_;
};

// Both, unchanged.
void run_experts(const Values& rows, const Experts& weights, const Spans& groups,
                 const ExpertsOptions& options, const Tensor& out, const Launcher& launcher);

// Whether the layer gives the top-k weights to the experts, rather than to combine. In float16, an expert's
// result may fit only once it is weighted.
inline bool weighs_in_experts(DType dtype) { return dtype == DType::kFloat16; }

// The format in which rows enter the first GEMM, or kPlain if it takes them as they are.
Format first_format(const Experts& weights, Format format);

// The first GEMM with its bias but no activation, for rows and stacks that are already in their formats.
void compute_preactivation(const Values& rows, const Stacks& stacks, const std::optional<Tensor>& bias,
                           const Spans& groups, const Tensor& preactivation, const Launcher& launcher);

// Splits a first GEMM's weights and bias into the gate's and the up projection's.
void split_gate(GemmProblem& problem, int inner, const Activation& activation);

// Points a first GEMM's saved_gate and saved_up at their columns of `preactivation`.
void set_saved_preactivation(GemmProblem& first, const Tensor& preactivation, const Activation& activation);

// The gate's (part 0) or the up projection's columns of a preactivation or its bias.
Tensor columns_of(const Tensor& whole, int part, const Activation& activation);

}  // namespace tokenyard
