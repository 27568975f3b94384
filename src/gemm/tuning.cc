#include "gemm/tuning.h"

#include <algorithm>

#include "gemm/common/alignment.h"
#include "gemm/sm80/tile_configs.h"
#include "gemm/sm90/tile_configs.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// With up to this many rows in a group, the time goes on reading the weights.
constexpr int kFewRows = 96;

std::int64_t expected_rows(const Groups& groups, std::int64_t capacity) {
  if (groups.expected_rows > 0) return std::min(groups.expected_rows, kMaxRows);
  return capacity / std::max<std::int64_t>(groups.counts.shape[0], 1);
}

// The most rows in a swap_ab tile. Smaller tiles leave room for more weights in flight, which few rows need.
int swap_ab_tile_rows(std::int64_t expected) {
  if (expected <= 20) return 32;
  if (expected <= 34) return 48;
  if (expected <= 48) return 64;
  return expected <= kFewRows ? 128 : 256;
}

// Evicting weights first spares what else is in L2, but costs a few percent of memory's speed. That pays
// while the weights are not much larger than L2.
bool has_few_weights(const GemmProblem& problem) {
  const Tensor& w = problem.w.data;
  const std::int64_t in_use = std::min(w.shape[0], problem.rows.data.shape[0]) * (problem.up ? 2 : 1);
  return in_use * w.shape[1] * w.shape[2] * size_of(w.dtype) <= std::int64_t{128} << 20;
}

// Given out round-robin, tiles of different heights let some blocks fall behind, so that they no longer share
// their operands in L2. A counter prevents that, but clearing it takes a couple of microseconds.
bool repays_a_tile_counter(const GemmProblem& problem, std::int64_t expected) {
  const auto rows = static_cast<double>(std::min(expected * problem.w.groups(), problem.rows.data.shape[0]));
  const double multiplications = rows * problem.w.n() * (problem.up ? 2 : 1) * problem.w.k();
  return multiplications > (problem.w.format == Format::kFp8Block ? 2e11 : 6e10);
}

int scale_slot_bytes(const GemmProblem& problem) {
  if (problem.w.format == Format::kPlain) return 0;
  if (problem.w.format == Format::kFp8Block) return sm90::kFp8ScaleBytes;
  const bool aligned = is_aligned_along(problem.w.scales, 2) && is_aligned_along(problem.up_or_w().scales, 2);
  return sm90::k4Bit.weights * (sm90::kScaleChunkBytes + (aligned ? 0 : 4));
}

// The most loads of scales that `stages` neighbouring stages can be using. Each tile starts a new load.
int scale_slots(Format format, int stages, int k_steps) {
  if (!has_4_bits(format)) return stages;
  const int stages_a_load = sm90::kScaleChunkBytes * block_width(format) / sm90::k4Bit.k;
  const int cut_short = k_steps % stages_a_load == 0 ? 0 : ceil_div(stages - 1, k_steps);
  return std::min(stages, 1 + ceil_div(stages - 1, stages_a_load) + cut_short);
}

// As many stages as shared memory holds.
void fit_stages(TilePlan& tiles, const tma::TileConfig& config, const GemmProblem& problem) {
  tiles.stage_bytes = config.weight_bytes() + tiles.m * config.row_lines * tma::kLineBytes;
  tiles.scale_slot_bytes = scale_slot_bytes(problem);
  const int room = sm90::kBufferBytes - config.staging_bytes;
  for (tiles.stages = tma::kMaxStages;; --tiles.stages) {
    tiles.scale_slots = scale_slots(problem.w.format, tiles.stages, ceil_div(problem.w.k(), config.k));
    if (tiles.stages * tiles.stage_bytes + tiles.scale_slots * tiles.scale_slot_bytes <= room) return;
  }
}

}  // namespace

TilePlan hopper_tiles(KernelKind kernel, const GemmProblem& problem, const DeviceInfo& device) {
  const tma::TileConfig& config = sm90::config_of(kernel);
  const std::int64_t expected = expected_rows(problem.groups, problem.rows.data.shape[0]);
  const bool many_rows = expected > kFewRows;
  const bool few_weights = has_few_weights(problem);
  const int columns = ceil_div(problem.w.n(), config.columns(problem.up.has_value()));
  // Where a tile's rows take more bytes than its weights, L2 cannot keep up unless two blocks share loads.
  const bool shares_loads = many_rows || kernel == KernelKind::kHopper4Bit;
  const int cluster = shares_loads && columns > 1 && device.sms > 1 ? 2 : 1;
  TilePlan tiles{
      .expected_rows = expected,
      .m = kernel == KernelKind::kHopperFp8 ? config.max_rows
                                            : std::min(swap_ab_tile_rows(expected), config.max_rows),
      .n = config.weights,
      .k = config.k,
      .cluster = cluster,
      .column_clusters = ceil_div(columns, cluster),
      .promotion = few_weights && !many_rows ? L2Promotion::k128Bytes : L2Promotion::k256Bytes,
      .evict_weights_first = few_weights,
      .dynamic_scheduling = many_rows && repays_a_tile_counter(problem, expected),
      // A kernel that starts early holds its SMs early, which a part of the device has no room for.
      .pdl_role = device.whole_device ? problem.pdl_role : PdlRole::kNone};
  fit_stages(tiles, config, problem);
  return tiles;
}

TilePlan portable_tiles(const GemmProblem& problem, const DeviceInfo& device) {
  return {.expected_rows = expected_rows(problem.groups, problem.rows.data.shape[0]),
          .m = sm80::kTileRows,
          .n = sm80::kTileWeights,
          .k = sm80::kTileK,
          .column_clusters = ceil_div(problem.w.n(), sm80::kTileWeights / (problem.up ? 2 : 1)),
          .stages = std::min(device.shared_bytes / sm80::kStageBytes, sm80::kMaxStages)};
}

TilePlan wgrad_tiles(KernelKind kernel, const WgradProblem& problem, const DeviceInfo& device) {
  const std::int64_t expected = expected_rows(problem.groups, problem.left.shape[0]);
  if (kernel == KernelKind::kPortable) {
    return {.expected_rows = expected,
            .m = sm80::kWgradSide,
            .n = sm80::kWgradSide,
            .k = sm80::kTileK,
            .stages = sm80::kWgradStages};
  }
  namespace wgrad = sm90::wgrad;
  const bool fp8 = kernel == KernelKind::kHopperFp8;
  // With few rows a tile is all stores, and blocks that share their loads only wait for each other.
  const bool shares_loads = expected > kFewRows && problem.out.shape[1] > wgrad::kTileLines;
  return {.expected_rows = expected,
          .m = wgrad::kTileLines,
          .n = wgrad::kTileColumns,
          .k = fp8 ? wgrad::kFp8TileK : wgrad::k16BitTileK,
          .cluster = shares_loads && device.sms > 1 ? 2 : 1,
          .column_clusters = ceil_div(static_cast<int>(problem.out.shape[2]), wgrad::kTileColumns),
          .stages = fp8 ? wgrad::kFp8Stages : wgrad::k16BitStages};
}

}  // namespace tokenyard
