// select_kernel() for a whole layer: whether it can do without dispatch and combine.
#include <algorithm>

#include "gemm/common/alignment.h"
#include "gemm/common/few_tokens.h"
#include "gemm/common/stream_k.h"
#include "gemm/select_split_k.h"
#include "gemm/tuning.h"

namespace tokenyard {
namespace {

// The dimensions of a stack of weights, and the second of a matrix.
constexpr int kN = 1;
constexpr int kK = 2;
constexpr int kWidth = 1;

// Every block of sort_rows counts all the slots, and has two counters for each expert.
constexpr std::int64_t kMaxSortedSlots = 1 << 17;
constexpr std::int64_t kMaxSortedExperts = 8192;

// What every way needs. Bad arguments are left for dispatch to refuse.
Reason check_call(const LayerProblem& layer, const DeviceInfo& device) {
  if (!device.is_gpu()) return Reason::kCpuDevice;
  if (layer.has_exchange) return Reason::kHasExchange;
  if (layer.saves_for_backward) return Reason::kSavesForBackward;
  if (layer.has_capacity) return Reason::kHasCapacity;
  if (layer.experts.custom_activation) return Reason::kCustomActivation;
  if (!device.whole_device) return Reason::kPartOfDevice;

  const Tensor& x = layer.x;
  const Tensor& ids = layer.topk_ids;
  const Tensor& weights = layer.topk_weights;
  const std::int64_t groups = layer.experts.down.shape[0];
  if (ids.elements() == 0 || ids.elements() > kMaxSortedSlots || groups > kMaxSortedExperts)
    return Reason::kSlotCount;
  const bool valid = (ids.dtype == DType::kInt32 || ids.dtype == DType::kInt64) && ids.shape[1] <= kMaxTopK &&
                     weights.ndim == 2 && weights.data != nullptr && weights.device == x.device &&
                     weights.shape[0] == ids.shape[0] && weights.shape[1] == ids.shape[1] &&
                     (weights.dtype == DType::kFloat32 || weights.dtype == x.dtype) && groups > 0 &&
                     x.shape[kWidth] > 0 && x.shape[kWidth] <= kMaxWidth;
  if (!valid) return Reason::kSlotArguments;
  if (layer.format != Format::kPlain && layer.format != Format::kFp8 && layer.format != Format::kFp8Row)
    return Reason::kLayerFormats;
  return is_aligned_along(x, kWidth) && x.shape[kWidth] % 8 == 0 ? Reason::kSupported
                                                                 : Reason::kLayerAlignment;
}

Reason check_formats(const LayerProblem& layer) {
  const Scaling& first = layer.experts.gate_up_scaling;
  const Scaling& second = layer.experts.down_scaling;
  if (first.format != second.format) return Reason::kLayerFormats;
  if (layer.format != Format::kPlain)
    return first.format == Format::kPlain ? Reason::kLayerFormats : Reason::kSupported;
  // INT4's scales are converted to the rows' type, which must not round them.
  const bool exact =
      !is_int4(first.format) || (first.scales.dtype == layer.x.dtype && second.scales.dtype == layer.x.dtype);
  return exact ? Reason::kSupported : Reason::kLayerFormats;
}

// Scales and zero points are read in aligned chunks of 16 bytes, so the last must lie within the tensor.
bool is_read_in_chunks(const Tensor& stack) {
  if (stack.ndim == 0) return true;
  std::int64_t end = 1;
  for (int dim = 0; dim < stack.ndim; ++dim) end += (stack.shape[dim] - 1) * stack.strides[dim];
  return is_contiguous_along_k(stack) &&
         (reinterpret_cast<std::uintptr_t>(stack.data) + end * size_of(stack.dtype)) % 16 == 0;
}

Reason check_layouts(const LayerProblem& layer) {
  const Experts& experts = layer.experts;
  const auto fits = [](const Tensor& w, const Scaling& scaling) {
    return is_aligned_along(w, kK) && w.shape[kK] * size_of(w.dtype) % 16 == 0 &&
           is_read_in_chunks(scaling.scales) && is_read_in_chunks(scaling.zero_points);
  };
  const bool aligned = fits(experts.gate_up, experts.gate_up_scaling) &&
                       fits(experts.down, experts.down_scaling) &&
                       (!experts.up || fits(*experts.up, experts.up_scaling));
  return aligned ? Reason::kSupported : Reason::kLayerAlignment;
}

// The most rows that a batch needs and that shared memory holds. It may be 0.
int batch_rows(const LayerProblem& layer, const DeviceInfo& device) {
  const Tensor& down = layer.experts.down;
  const Format format = layer.experts.down_scaling.format;
  const int k = static_cast<int>(std::max(down.shape[kN], down.shape[kK] * (has_4_bits(format) ? 2 : 1)));
  int rows = static_cast<int>(std::min<std::int64_t>(layer.x.shape[0], stream_k::kMaxBatch));
  for (; rows > 0; --rows) {
    const stream_k::SharedLayout layout(format, k, stream_k::warps_for(device.shared_bytes), rows,
                                        static_cast<int>(layer.topk_ids.elements()),
                                        static_cast<int>(down.shape[0]));
    if (layout.bytes + stream_k::kStaticSharedBytes <= device.shared_bytes) break;
  }
  return rows;
}

// Whether the grouped GEMMs read the weights so much faster that it makes up for sorting the rows.
bool grouped_gemms_are_faster(const LayerProblem& layer, const DeviceInfo& device) {
  return device.is_hopper() && !device.portable && !has_4_bits(layer.experts.down_scaling.format) &&
         weight_bytes_in_use(layer) > kManyWeightBytes;
}

bool is_for_few_tokens(const LayerProblem& layer) {
  const bool plain = layer.format == Format::kPlain &&
                     layer.experts.gate_up_scaling.format == Format::kPlain &&
                     layer.experts.down_scaling.format == Format::kPlain;
  return plain && layer.x.shape[0] <= kFewTokens && layer.topk_ids.elements() <= kFewSlots &&
         check_layouts(layer) == Reason::kSupported && weight_bytes_in_use(layer) <= kManyWeightBytes;
}

KernelPlan plan_few_tokens(const LayerProblem& layer) {
  return {.kernel = KernelKind::kFewTokens,
          .tiles = {.expected_rows = ceil_div(layer.topk_ids.elements(), layer.experts.down.shape[0]),
                    .m = static_cast<int>(layer.x.shape[0]),
                    .n = kWarpTileWeights,
                    .k = kWarpTileK,
                    .stages = kWarpStages}};
}

bool has_repacked_weights(const LayerProblem& layer) {
  return layer.experts.gate_up_scaling.repacking != Repacking::kNone ||
         layer.experts.down_scaling.repacking != Repacking::kNone;
}

KernelPlan plan_stream_k(const LayerProblem& layer, const DeviceInfo& device) {
  const auto grouped_gemms = [](Reason reason) {
    return KernelPlan{.kernel = KernelKind::kUnfused, .reason = reason};
  };
  const std::int64_t slots = layer.topk_ids.elements();
  const std::int64_t groups = layer.experts.down.shape[0];
  if (layer.invariant) return grouped_gemms(Reason::kInvariant);
  if (has_repacked_weights(layer)) return grouped_gemms(Reason::kLayerFormats);
  if (slots > stream_k::kMaxSlots || groups > stream_k::kMaxGroups) return grouped_gemms(Reason::kSlotCount);
  for (const Reason reason : {check_formats(layer), check_layouts(layer)}) {
    if (reason != Reason::kSupported) return grouped_gemms(reason);
  }
  // An expert's weights are read once for each of its batches, so few experts may have a second.
  const std::int64_t expected = ceil_div(slots, groups);
  const int rows = batch_rows(layer, device);
  if (grouped_gemms_are_faster(layer, device)) return grouped_gemms(Reason::kManyWeights);
  if (rows < layer.x.shape[0] && rows < 2 * expected) return grouped_gemms(Reason::kManyRows);
  return {.kernel = KernelKind::kStreamK,
          .tiles = {.expected_rows = expected,
                    .m = rows,
                    .n = stream_k::kTileWeights,
                    .k = stream_k::step_width(layer.experts.down_scaling.format),
                    .stages = 1,
                    .evict_weights_first = weight_bytes_in_use(layer) <= kFewWeightBytes}};
}

}  // namespace

KernelPlan select_kernel(const LayerProblem& problem, const DeviceInfo& device) {
  const Reason reason = check_call(problem, device);
  if (reason != Reason::kSupported) return {.kernel = KernelKind::kUnfused, .reason = reason};
  const auto decoding = is_for_few_tokens(problem) ? plan_few_tokens(problem) : plan_split_k(problem, device);
  KernelPlan plan = decoding ? *decoding : plan_stream_k(problem, device);
  plan.without_exchange = true;
  return plan;
}

}  // namespace tokenyard
