// The backward passes. Each takes `grad`, the gradient of its forward call's result, and that call's
// arguments. Dispatch's is AnyExchange::dispatch_backward.
//
// `grad` has the type of any plain weights. Gradients pass straight through quantisation, and with kFp8 all
// GEMMs of plain weights are in FP8. In a gradient of rows, those in no group hold anything.
#pragma once

#include <optional>

#include "tokenyard/exchange.h"
#include "tokenyard/gemm.h"
#include "tokenyard/layer.h"

namespace tokenyard {

// What a call with kFp8 makes of a plain weight [experts, n, k]. Both are kFp8Block. Calls that are given
// `weights` in its place, and `transposed` in a Kept, quantise nothing of it and give the same bits.
struct Fp8Weights {
  Values weights;
  Values transposed;  // [experts, k, n]
};

Fp8Weights quantize_for_training(const Tensor& w, const Context& context = {});

// What a trainer may keep for one weight [experts, n, k] from call to call.
struct Kept {
  std::optional<Values>
      transposed;             // The input gradient's weight. With it, a kFp8Block weight trains in FP8.
  std::optional<Tensor> sum;  // float32. The weight's gradient is added to it, and is not returned.
};

// Which gradients to work out. Ranks need not agree.
struct Wanted {
  bool rows = true;
  bool weights = true;  // The top-k weights.
  bool gate_up = true;  // And `up`.
  bool down = true;
  bool biases = true;
  Kept gate_up_kept{}, up_kept{}, down_kept{};
};

// Each is there if it was wanted and its argument was given. Those of the top-k weights are float32, those of
// biases have the bias's type, and the others have that of `grad`. A transposed weight's is transposed too.
struct Gradients {
  std::optional<Tensor> rows;  // For moe, of x.
  std::optional<Tensor> weights;
  std::optional<Tensor> gate_up, up, down;
  std::optional<Tensor> gate_up_bias, down_bias;
};

// Its w and its bias count as gate_up and gate_up_bias.
Gradients grouped_gemm_backward(const Tensor& grad, const Values& rows, const Values& w, const Groups& groups,
                                const GemmOptions& options = {}, const Wanted& wanted = {},
                                const Context& context = {});

// It reads options.preactivation, or without that works it out again. It takes no custom_activation.
Gradients experts_backward(const Tensor& grad, const Values& rows, const Experts& weights,
                           const Groups& groups, const ExpertsOptions& options = {},
                           const Wanted& wanted = {}, const Context& context = {});

// It counts as a dispatch. The gradient of the rows is always there, and that of `weights` if `y` is given.
Gradients combine_backward(AnyExchange& exchange, const Tensor& grad, const Route& route,
                           const std::optional<Tensor>& weights = {}, const std::optional<Tensor>& y = {},
                           const Context& context = {});

// It counts as two dispatches and a combine, since it sends x again rather than keep its rows. The gradients
// of x and of the top-k weights are always there, since other ranks may want theirs.
Gradients moe_backward(const Tensor& grad, const Tensor& x, const MoeSaved& saved, const Experts& weights,
                       const MoeOptions& options = {}, const Wanted& wanted = {},
                       const Context& context = {});

}  // namespace tokenyard
