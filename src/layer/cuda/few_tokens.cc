#include "layer/few_tokens.h"

#include <algorithm>

#include "gemm/common/cuda/args.h"
#include "layer/cuda/few_tokens.h"
#include "layer/experts.h"
#include "tokenyard/limits.h"

namespace tokenyard::gpu {
namespace {

// Past this, the grouped GEMM's faster reading makes up for the steps around it.
constexpr std::int64_t kMaxWeightBytes = std::int64_t{512} << 20;

// Bad ids and weights are left for dispatch to refuse.
bool takes_slots(const Tensor& x, const Tensor& ids, const Tensor& weights) {
  return x.shape[0] <= kFewTokens && ids.elements() > 0 && ids.elements() <= kFewSlots &&
         (ids.dtype == DType::kInt32 || ids.dtype == DType::kInt64) && weights.ndim == 2 &&
         weights.data != nullptr && weights.device == x.device && weights.shape[0] == ids.shape[0] &&
         weights.shape[1] == ids.shape[1] && (weights.dtype == DType::kFloat32 || weights.dtype == x.dtype);
}

bool takes_weights(const Stacks& stacks, std::int64_t slots) {
  const auto in_lines = [](const Weights& w) {
    return w.format == Format::kPlain && is_aligned_along(w.data, 2) && w.k() % 8 == 0 && w.k() <= kMaxWidth;
  };
  const std::int64_t experts = stacks.down.groups();
  const std::int64_t each =
      std::int64_t{2} * stacks.down.n() * (stacks.preactivation_width() + stacks.down.k());
  return experts > 0 && experts <= kMaxExperts && std::min(experts, slots) * each <= kMaxWeightBytes &&
         in_lines(stacks.gate_up) && in_lines(stacks.up.value_or(stacks.gate_up)) && in_lines(stacks.down);
}

Projection projection_of(const Weights& w, const std::optional<Tensor>& bias) {
  return {matrix_of(w.data, 0), w.data.strides[0] * size_of(w.data.dtype), Matrix(bias)};
}

}  // namespace

bool takes_few_tokens(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                      const Experts& weights, const MoeOptions& options, const Context& context) {
  return options.exchange == nullptr && options.saved == nullptr && options.format == Format::kPlain &&
         !options.capacity && !weights.custom_activation && takes_slots(x, topk_ids, topk_weights) &&
         is_aligned_along(x, 1) && takes_weights(Stacks(weights), topk_ids.elements()) &&
         (!context.sms || *context.sms >= sm_count(x.device));
}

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
