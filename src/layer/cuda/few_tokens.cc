#include "layer/few_tokens.h"

#include <algorithm>

#include "layer/cuda/few_tokens.h"
#include "layer/experts.h"

namespace tokenyard::gpu {
namespace {

Projection projection_of(const Weights& w, const std::optional<Tensor>& bias) {
  return {matrix_of(w.data, 0), w.data.strides[0] * size_of(w.data.dtype), Matrix(bias)};
}

}  // namespace

Tensor moe_of_few_tokens(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                         const Experts& weights, const std::vector<Tensor>& bias,
                         const std::optional<Tensor>& given_out, const Context& context) {
  const Stacks stacks(weights);
  GemmProblem first{.w = stacks.gate_up, .up = stacks.up, .bias = weights.gate_up_bias};
  const int inner = stacks.down.k();
  if (weights.activation.gated()) split_gate(first, inner, weights.activation);
  const Tensor intermediate = context.allocate({topk_ids.elements(), inner}, x.dtype, x.device);
  Tensor out = given_out ? *given_out : context.allocate({x.shape[0], x.shape[1]}, x.dtype, x.device);
  const Projection gate = projection_of(first.w, first.bias);
  FewTokensArgs args{.tokens = static_cast<int>(x.shape[0]),
                     .top_k = static_cast<int>(topk_ids.shape[1]),
                     .experts = stacks.down.groups(),
                     .hidden = stacks.down.n(),
                     .inner = inner,
                     .x = Matrix(x),
                     .ids = Matrix(topk_ids),
                     .weights = Matrix(topk_weights),
                     .intermediate = Matrix(intermediate),
                     .out = Matrix(out),
                     .gate = gate,
                     .up = first.up ? projection_of(*first.up, first.up_bias) : gate,
                     .down = projection_of(stacks.down, weights.down_bias),
                     .activation = weights.activation,
                     .errors = device_errors(x.device)};
  std::ranges::transform(bias, args.bias, [](const Tensor& term) { return Matrix(term); });
  launch_few_tokens(Queue(x.device, context), args);
  return out;
}

}  // namespace tokenyard::gpu
