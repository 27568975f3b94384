// select_kernel() for a whole layer: whether it can do without dispatch and combine.
#include <algorithm>

#include "gemm/common/alignment.h"
#include "gemm/select.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// The dimensions of a stack of weights, and the second of a matrix.
constexpr int kN = 1;
constexpr int kK = 2;
constexpr int kWidth = 1;

// Past this, the grouped GEMM's faster reading makes up for the dispatch and the combine around it.
constexpr std::int64_t kMaxFewTokensWeightBytes = std::int64_t{512} << 20;

// Bad ids and weights are left for dispatch to refuse.
Reason check_few_slots(const Tensor& x, const Tensor& ids, const Tensor& weights) {
  if (x.shape[0] > kFewTokens || ids.elements() == 0 || ids.elements() > kFewSlots) return Reason::kSlotCount;
  const bool valid = (ids.dtype == DType::kInt32 || ids.dtype == DType::kInt64) && weights.ndim == 2 &&
                     weights.data != nullptr && weights.device == x.device &&
                     weights.shape[0] == ids.shape[0] && weights.shape[1] == ids.shape[1] &&
                     (weights.dtype == DType::kFloat32 || weights.dtype == x.dtype);
  return valid ? Reason::kSupported : Reason::kSlotArguments;
}

Reason check_few_weights(const Experts& experts, std::int64_t slots) {
  if (experts.gate_up_scaling.format != Format::kPlain || experts.down_scaling.format != Format::kPlain)
    return Reason::kQuantized;
  const Tensor& down = experts.down;
  for (const Tensor* w : {&experts.gate_up, experts.up ? &*experts.up : &experts.gate_up, &down}) {
    if (!is_aligned_along(*w, kK) || w->shape[kK] % 8 != 0 || w->shape[kK] > kMaxWidth)
      return Reason::kLayerAlignment;
  }
  const std::int64_t count = down.shape[0];
  const std::int64_t gate_up_rows = experts.gate_up.shape[kN] * (experts.up ? 2 : 1);
  const std::int64_t expert_bytes = 2 * down.shape[kN] * (gate_up_rows + down.shape[kK]);
  const bool few =
      count > 0 && count <= kMaxExperts && std::min(count, slots) * expert_bytes <= kMaxFewTokensWeightBytes;
  return few ? Reason::kSupported : Reason::kManyWeights;
}

Reason check_few_tokens(const LayerProblem& layer, const DeviceInfo& device) {
  if (!device.is_gpu()) return Reason::kCpuDevice;
  if (layer.has_exchange) return Reason::kHasExchange;
  if (layer.saves_for_backward) return Reason::kSavesForBackward;
  if (layer.has_capacity) return Reason::kHasCapacity;
  if (layer.experts.custom_activation) return Reason::kCustomActivation;
  if (layer.format != Format::kPlain) return Reason::kQuantized;
  if (!device.whole_device) return Reason::kPartOfDevice;
  const Reason slots = check_few_slots(layer.x, layer.topk_ids, layer.topk_weights);
  if (slots != Reason::kSupported) return slots;
  if (!is_aligned_along(layer.x, kWidth)) return Reason::kLayerAlignment;
  return check_few_weights(layer.experts, layer.topk_ids.elements());
}

TilePlan few_tokens_tiles(const LayerProblem& problem) {
  return {.expected_rows = ceil_div(problem.topk_ids.elements(), problem.experts.down.shape[0]),
          .m = static_cast<int>(problem.x.shape[0]),
          .n = kWarpTileWeights,
          .k = kWarpTileK,
          .stages = kWarpStages};
}

}  // namespace

KernelPlan select_kernel(const LayerProblem& problem, const DeviceInfo& device) {
  const Reason reason = check_few_tokens(problem, device);
  if (reason != Reason::kSupported) return {.kernel = KernelKind::kUnfused, .reason = reason};
  return {.kernel = KernelKind::kFewTokens, .tiles = few_tokens_tiles(problem)};
}

}  // namespace tokenyard
