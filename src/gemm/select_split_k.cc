#include "gemm/select_split_k.h"

#include "gemm/common/alignment.h"
#include "gemm/sm90/split_k/sizes.h"
#include "gemm/tuning.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

namespace split_k = sm90::split_k;

// Of the groups of a GEMM, which only the device can count. With more, the grouped GEMM fills the SMs too.
constexpr std::int64_t kMaxGroups = 128;
constexpr int kBatchRows = 4;
constexpr std::int64_t kMaxCapacity = 1 << 19;  // So that an int counts the tiles.

// With less of a ring, or more weights, the grouped GEMMs make up for sorting the rows. Measured on an H100
// and an H200.
constexpr int kLeastWideStages = 2 * split_k::kConsumers;
constexpr std::int64_t kMostWideBytes = std::int64_t{1} << 30;

bool is_whole_hopper(const DeviceInfo& device) {
  return device.is_hopper() && !device.portable && device.whole_device;
}

// It loads a word of scales for each 128 of k.
bool has_words_of_scales(const Weights& w) {
  if (w.format != Format::kMxfp8) return has_float_scales(w.format);
  const Tensor& scales = w.scales;
  const auto address = reinterpret_cast<std::intptr_t>(scales.data);
  return scales.strides[2] == 1 &&
         (address | scales.strides[0] | scales.strides[1] | scales.shape[2]) % 4 == 0;
}

// Whether it has a kernel for these weights with rows that it multiplies in `format`, or else in `type`.
bool takes(const Weights& w, Format format, DType type) {
  const bool fp8 = format == Format::kFp8 || format == Format::kFp8Row;
  if (const Format needed = needed_row_format(w.repacking); needed != Format::kPlain) return format == needed;
  if (!is_repacked(w)) return has_words_of_scales(w) && fp8 && is_aligned_along(w.data, 2) && w.k() % 8 == 0;
  return (format == Format::kPlain || (fp8 && type == DType::kBFloat16)) &&
         (!is_int4(w.format) || w.scales.dtype == type);
}

std::optional<KernelPlan> plan_for(const Weights& w, int batch_rows, std::int64_t bytes_in_use) {
  const split_k::SharedLayout layout(w, batch_rows, false);
  if (layout.stages == 0) return std::nullopt;
  return KernelPlan{.kernel = KernelKind::kSplitK,
                    .tiles = {.expected_rows = 1,
                              .m = batch_rows,
                              .n = kPanelRows,
                              .k = split_k::stage_width(w),
                              .stages = layout.stages,
                              .evict_weights_first = is_repacked(w) || split_k::is_wide(batch_rows) ||
                                                     bytes_in_use <= 2 * kFewWeightBytes}};
}

// With about one row an expert, 16-bit weights are as fast on the other kernels.
bool suits_narrow(const LayerProblem& layer, const Weights& down) {
  // For these weights, the grouped GEMMs need a pass between them, or multiply in 16 bits.
  const bool gains_more = needed_row_format(down.repacking) != Format::kPlain ||
                          down.format == Format::kFp8 || down.format == Format::kMxfp8;
  return down.format != Format::kPlain && layer.topk_ids.elements() <= split_k::kNarrowSlots &&
         layer.x.shape[0] <= split_k::kNarrowRows &&
         weight_bytes_in_use(layer) <= (gains_more ? 2 : 1) * kManyWeightBytes;
}

// With more tokens than a batch has rows, a popular expert's weights would be read more than once.
bool suits_wide(const LayerProblem& layer, const Weights& first, const Weights& second) {
  static_assert(split_k::kWideRows * kMaxTopK <= split_k::kWideSlots);
  const auto streams_well = [](const Weights& w) {
    return !is_repacked(w) && split_k::SharedLayout(w, split_k::kWideRows, false).stages >= kLeastWideStages;
  };
  return layer.x.shape[0] <= split_k::kWideRows && second.groups() <= split_k::kWideGroups &&
         weight_bytes_in_use(layer) <= kMostWideBytes && streams_well(first) && streams_well(second);
}

}  // namespace

std::optional<KernelPlan> plan_split_k(const GemmProblem& problem, const DeviceInfo& device) {
  const Tensor& rows = problem.rows.data;
  if (problem.groups.expected_rows != 1 || !is_whole_hopper(device) || problem.w.groups() > kMaxGroups ||
      rows.shape[0] > kMaxCapacity || !is_aligned_along(rows, 1) || problem.zero_padding ||
      problem.round_to_fp8 || problem.groups.table.data != nullptr)
    return std::nullopt;
  const bool quantized = problem.rows.format != Format::kPlain;
  const Format format = quantized ? problem.rows.format : problem.round_rows_to;
  const Tensor& out = problem.out.data;
  if (problem.out.format != Format::kPlain || out.dtype == DType::kFloat32 ||
      (quantized && !split_k::multiplies_in_fp8(problem.w)) || !takes(problem.w, format, rows.dtype) ||
      !takes(problem.up_or_w(), format, rows.dtype) || (is_repacked(problem.w) && !fills_panels(problem)))
    return std::nullopt;
  auto plan = plan_for(problem.w, kBatchRows, weight_bytes_in_use(problem));
  if (plan) plan->tiles.pdl_role = problem.pdl_role;
  return plan;
}

std::optional<KernelPlan> plan_split_k(const LayerProblem& layer, const DeviceInfo& device) {
  if (!is_whole_hopper(device) || layer.invariant) return std::nullopt;
  const Experts& experts = layer.experts;
  const Weights first = weights_of(experts.gate_up, experts.gate_up_scaling);
  const Weights second = weights_of(experts.down, experts.down_scaling);
  const bool narrow = suits_narrow(layer, second);
  if (!narrow && !suits_wide(layer, first, second)) return std::nullopt;
  const int rows = narrow ? static_cast<int>(layer.x.shape[0]) : split_k::kWideRows;
  const Format format = gemm_row_format(layer.format, first);
  const auto taken = [&](const Weights& w) {
    if (w.format != Format::kPlain) return takes(w, format, layer.x.dtype);
    return !narrow && format == Format::kPlain && is_aligned_along(w.data, 2) && w.k() % 8 == 0;
  };
  if (format != gemm_row_format(layer.format, second) || !taken(first) || !taken(second) ||
      (experts.up && !taken(weights_of(*experts.up, experts.up_scaling))) ||
      (is_repacked(first) && second.k() % kPanelRows != 0) || !plan_for(second, rows, 0))
    return std::nullopt;
  return plan_for(first, rows, weight_bytes_in_use(layer));
}

}  // namespace tokenyard
