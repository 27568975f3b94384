// A grouped GEMM with its epilogue, after its arguments have been checked:
//
//   out[r] = row_weights[r] × activation(w[g] · rows[r] + bias[g], up[g] · rows[r] + up_bias[g])
#pragma once

#include <optional>
#include <string_view>

#include "core/checks.h"
#include "tokenyard/activation.h"
#include "tokenyard/context.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct GemmProblem {
  Tensor rows;               // [capacity, k]
  Tensor w;                  // [groups, n, k]
  std::optional<Tensor> up;  // Like w. Set if the activation is gated.
  std::optional<Tensor> bias, up_bias;
  std::optional<Activation> activation;
  std::optional<Tensor> row_weights;
  Groups groups;
  Tensor out;  // [capacity, n]
};

void check_rows(const Tensor& rows, const Groups& groups, const Context& context);

// A weight or bias, on the device of `rows` and of its type. A bias may be float32 too.
void check_weight(std::string_view name, const Tensor& weight, const Tensor& rows,
                  std::initializer_list<Dim> dims);
void check_bias(std::string_view name, const std::optional<Tensor>& bias, const Tensor& rows,
                std::initializer_list<Dim> dims);

// `out` once it is checked, or a new tensor.
Tensor gemm_output(const Tensor& rows, Dim width, const std::optional<Tensor>& out, const Context& context);

void run(const GemmProblem& problem, const Context& context);

namespace cpu {
void run(const GemmProblem& problem, const Context& context);
}
namespace sm90 {
void run(const GemmProblem& problem, const Context& context);
}

}  // namespace tokenyard
