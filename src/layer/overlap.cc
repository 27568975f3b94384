#include "layer/overlap.h"

#include <algorithm>

#include "exchange/api/pipelined_round.h"
#include "gemm/common/device_info.h"
#include "layer/experts.h"

namespace tokenyard {
namespace {

// What one SM does in a second, on an H100 and with the portable kernels.
constexpr double kFp8Products = 5e12, kProducts = 2.7e12, kPortableProducts = 0.7e12;
constexpr double kWeightBytes = 22e9;

[[maybe_unused]] constexpr std::int64_t kMostDecodingRows = 32;  // An expert.

// Beside larger stacks the fork and the join cost as much as the prefetch gained.
[[maybe_unused]] constexpr double kMostPrefetchedStack = 128 << 20;

double bytes_of(const Tensor& tensor) {
  return static_cast<double>(tensor.elements()) * size_of(tensor.dtype);
}

// If every rank has as many tokens, and they are spread evenly.
double expert_seconds(std::int64_t rows, const Experts& weights, Format format, const DeviceInfo& device) {
  const Stacks stacks(weights);
  const double a_row = static_cast<double>(stacks.preactivation_width() + stacks.down.k()) * stacks.down.n();
  const double tuned = format == Format::kFp8 || format == Format::kFp8Row ? kFp8Products : kProducts;
  const double products = device.is_hopper() && !device.portable ? tuned : kPortableProducts;
  const double bytes = bytes_of(weights.gate_up) * (weights.up ? 2 : 1) + bytes_of(weights.down);
  return std::max(static_cast<double>(rows) * a_row / products, bytes / kWeightBytes) / device.sms;
}

PipelineProblem problem_of(const Tensor& x, const Experts& weights, const MoeOptions& options,
                           const Context& context) {
  const Format format = first_format(weights, options.format);
  const RowShape token(format, x.dtype, static_cast<int>(x.shape[1]));
  PipelineProblem problem{.tokens = x.shape[0],
                          .token_bytes = outbox_offset(token, kPlanes),
                          .sum_bytes = x.shape[1] * size_of(x.dtype)};
  if (x.device.is_cuda()) {
    const DeviceInfo device = device_info(x.device, context.sms);
    problem.sms = device.sms;
    problem.expert_seconds =
        expert_seconds(x.shape[0] * options.exchange->config().top_k, weights, format, device);
  }
  return PipelinedRound::complete(*options.exchange, problem);
}

}  // namespace

std::optional<Schedule> schedule_layer(const Tensor& x, const Experts& weights, const MoeOptions& options,
                                       const Context& context) {
  // The caller's activation takes all rows at once.
  if (options.exchange == nullptr || weights.custom_activation) return std::nullopt;
  return schedule_pipeline(problem_of(x, weights, options, context));
}

std::optional<BackwardSchedule> schedule_layer_backward(const Tensor& x, const Experts& weights,
                                                        const MoeOptions& options, const Context& context) {
  return schedule_backward(problem_of(x, weights, options, context));
}

std::shared_ptr<void> prefetch_beside_dispatch([[maybe_unused]] const Tensor& x,
                                               [[maybe_unused]] const Experts& weights,
                                               [[maybe_unused]] const MoeOptions& options,
                                               [[maybe_unused]] const Context& context) {
#ifdef TOKENYARD_CUDA
  if (options.exchange == nullptr || !x.device.is_cuda() || chosen_waves() == 1) return nullptr;
  const std::int64_t slots = x.shape[0] * options.exchange->config().top_k;
  // With more rows, memory is not what limits the experts.
  if (slots == 0 || slots > kMostDecodingRows * weights.gate_up.shape[0]) return nullptr;
  if (bytes_of(weights.gate_up) > kMostPrefetchedStack) return nullptr;
  return PipelinedRound::beside_link(*options.exchange, context, [&](const Context& side, int neighbours) {
    gpu::prefetch_weights(weights.gate_up, slots, neighbours, side);
  });
#else
  return nullptr;
#endif
}

Experts some_experts(Experts all, int first, int count) {
  const auto cut = [&](Tensor& stack) {
    if (stack.ndim != 0) stack = stack.slice(0, first, count);
  };
  cut(all.gate_up);
  cut(all.down);
  for (std::optional<Tensor>* stack : {&all.up, &all.gate_up_bias, &all.down_bias}) {
    if (*stack) cut(**stack);
  }
  for (Scaling* scaling : {&all.gate_up_scaling, &all.down_scaling, &all.up_scaling}) {
    for (Tensor* stack : {&scaling->scales, &scaling->outer_scale, &scaling->zero_points}) cut(*stack);
  }
  return all;
}

// An expected_rows of 1 would make the bits depend on the waves.
Groups some_groups(const Groups& all, int first, int count) {
  return {all.starts.slice(0, first, count), all.counts.slice(0, first, count),
          std::max(all.expected_rows, kLeastInvariantRows)};
}

}  // namespace tokenyard
