#include "gemm/tuning.h"

#include <algorithm>
#include <limits>

#include "gemm/common/alignment.h"
#include "gemm/sm80/tile_configs.h"
#include "gemm/sm90/scale_chunks.h"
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

// The most rows in a swap_ab tile. Its kernel may have a lower limit. Smaller tiles leave room for more
// weights in flight, which few rows need.
int swap_ab_tile_rows(std::int64_t expected, bool has_short_tile) {
  if (expected <= 20) return 32;
  if (expected <= 34) return 48;
  if (expected <= 48) return 64;
  if (expected <= 68 && has_short_tile) return sm90::kShortRows;
  return expected <= kFewRows ? 128 : std::numeric_limits<int>::max();
}

std::int64_t bytes_of_one(const Tensor& stack) {
  return stack.shape[1] * stack.shape[2] * size_of(stack.dtype);
}

bool has_few_weights(const GemmProblem& problem) { return weight_bytes_in_use(problem) <= kFewWeightBytes; }

// Given out round-robin, tiles of different heights let some blocks fall behind, so that they no longer share
// their operands in L2. A counter prevents that, but clearing it takes a couple of microseconds.
bool repays_a_tile_counter(const GemmProblem& problem, std::int64_t expected) {
  const auto rows = static_cast<double>(std::min(expected * problem.w.groups(), problem.rows.data.shape[0]));
  const double multiplications = rows * problem.w.n() * (problem.up ? 2 : 1) * problem.w.k();
  return multiplications > (problem.w.format == Format::kFp8Block ? 2e11 : 6e10);
}

// The most chunks of scales that `stages` neighbouring stages can be using. Each tile starts a new chunk.
int scale_slots(int stages, int stages_a_chunk, int k_steps) {
  const int cut_short = k_steps % stages_a_chunk == 0 ? 0 : ceil_div(stages - 1, k_steps);
  return std::min(stages, 1 + ceil_div(stages - 1, stages_a_chunk) + cut_short);
}

// Where rows of 4-bit weights straddle the 256 bytes that L2 fetches, as gpt-oss's 1440 do, memory delivers a
// short tile's weights faster with fewer of them in flight.
int most_stages(const tma::TileConfig& config, const GemmProblem& problem) {
  const bool straddles =
      !config.repacked && config.max_rows == sm90::kShortRows && problem.w.data.strides[1] % 256 != 0;
  return straddles && !has_few_weights(problem) ? 4 : tma::kMaxStages;
}

// As many of those as shared memory holds.
void fit_stages(TilePlan& tiles, const tma::TileConfig& config, const GemmProblem& problem) {
  const bool fp8_block = problem.w.format == Format::kFp8Block;
  const auto chunks = config.scaled && !fp8_block && !config.repacked ? sm90::ScaleChunks(problem, config)
                                                                      : sm90::ScaleChunks();
  tiles.stage_bytes = config.weight_bytes() + tiles.m * config.row_lines * tma::kLineBytes;
  tiles.scale_slot_bytes = fp8_block ? sm90::kFp8ScaleBytes : chunks.slot_bytes;
  const int room = sm90::kBufferBytes - config.staging_bytes;
  for (tiles.stages = most_stages(config, problem);; --tiles.stages) {
    tiles.scale_slots = scale_slots(tiles.stages, chunks.stages, ceil_div(problem.w.k(), config.k));
    if (tiles.stages * tiles.stage_bytes + tiles.scale_slots * tiles.scale_slot_bytes <= room) return;
  }
}

// A secondary's early blocks need about one more wave of work, and each report stalls a consumer.
int reported_rows(const TilePlan& tiles, const GemmProblem& problem, const DeviceInfo& device) {
  const std::int64_t expected = std::max<std::int64_t>(tiles.expected_rows, 1);
  const std::int64_t a_group =
      ceil_div<std::int64_t>(expected, tiles.m) * tiles.column_clusters * tiles.cluster;
  const std::int64_t groups = ceil_div(2 * std::int64_t{device.sms}, a_group) + 1;
  return static_cast<int>(std::min(groups * (expected + 1), problem.rows.data.shape[0]));
}

}  // namespace

std::int64_t weight_bytes_in_use(const GemmProblem& problem) {
  return std::min(problem.w.data.shape[0], problem.rows.data.shape[0]) * (problem.up ? 2 : 1) *
         bytes_of_one(problem.w.data);
}

std::int64_t weight_bytes_in_use(const LayerProblem& layer) {
  const Experts& experts = layer.experts;
  return std::min(experts.down.shape[0], layer.topk_ids.elements()) *
         (bytes_of_one(experts.gate_up) * (experts.up ? 2 : 1) + bytes_of_one(experts.down));
}

TilePlan hopper_tiles(KernelKind kernel, const GemmProblem& problem, const DeviceInfo& device) {
  const std::int64_t expected = expected_rows(problem.groups, problem.rows.data.shape[0]);
  const bool has_short_tile = sm90::config_of(kernel, sm90::kShortRows).max_rows == sm90::kShortRows;
  const int tile_rows = swap_ab_tile_rows(expected, has_short_tile);
  const tma::TileConfig& config = sm90::config_of(kernel, tile_rows);
  const bool many_rows = expected > kFewRows;
  const bool few_weights = has_few_weights(problem);
  const int columns = ceil_div(problem.w.n(), config.columns(problem.up.has_value()));
  // Where a tile's rows take more bytes than its weights, L2 cannot keep up unless two blocks share loads.
  // With few rows, that gains less than a block with no columns would lose.
  const bool has_heavy_rows = has_4_bits(problem.w.format) && (!config.repacked || expected > 16);
  const bool shares_loads = many_rows || (has_heavy_rows && columns % 2 == 0);
  const bool gathers = problem.gathered && kernel != KernelKind::kHopperFp8;
  // Of three columns, a second cluster would have only one. In FP8, that costs more than sharing loads gains.
  const bool half_idle =
      kernel == KernelKind::kHopperFp8 && !problem.up && columns == 3 && expected > config.max_rows;
  const int cluster = shares_loads && !gathers && !half_idle && columns > 1 && device.sms > 1 ? 2 : 1;
  TilePlan tiles{
      .expected_rows = expected,
      .m = kernel == KernelKind::kHopperFp8 ? config.max_rows : std::min(tile_rows, config.max_rows),
      .n = config.weights,
      .k = config.k,
      .cluster = cluster,
      .column_clusters = ceil_div(columns, cluster),
      .promotion = few_weights && !many_rows ? L2Promotion::k128Bytes : L2Promotion::k256Bytes,
      .evict_weights_first = few_weights || (config.repacked && !many_rows),
      .dynamic_scheduling = many_rows && repays_a_tile_counter(problem, expected),
      // A kernel that starts early holds its SMs early, which a part of the device has no room for.
      .pdl_role = device.whole_device ? problem.pdl_role : PdlRole::kNone};
  fit_stages(tiles, config, problem);
  tiles.reported_rows = reported_rows(tiles, problem, device);
  return tiles;
}

// One warp copies the rows, and no two blocks share them. That keeps up only while reading the weights takes
// the time. Kernels that unpack to 16 bits have no cycles to spare for it.
bool gathering_pays(KernelKind kernel, const TilePlan& tiles) {
  switch (kernel) {
    case KernelKind::kHopper16Bit: return tiles.expected_rows <= 128;
    case KernelKind::kHopperFp8:
    case KernelKind::kHopperFp8Row: return tiles.expected_rows <= 64;
    case KernelKind::kHopperRepackedFp8:
    case KernelKind::kHopperRepackedFp8Blocks: return tiles.expected_rows <= 32;
    default: return false;
  }
}

bool has_many_rows(const TilePlan& tiles) { return tiles.expected_rows > kFewRows; }

// A cluster has the weights and the rows that one of tall tiles has, but splits them the other way.
TilePlan gathering_tiles(TilePlan tiles, const GemmProblem& problem) {
  const tma::TileConfig& config = sm90::kGathering;
  tiles.m = config.max_rows;
  tiles.n = config.weights;
  tiles.cluster = 2;
  tiles.column_clusters = ceil_div(problem.w.n(), config.columns(problem.up.has_value()));
  fit_stages(tiles, config, problem);
  return tiles;
}

// A narrower product would end before the sums do. The narrowest that was timed has 1536 columns.
bool sums_slots_well(const KernelPlan& plan, int other_width) {
  return plan.reason == Reason::kSupported && has_many_rows(plan.tiles) && other_width >= 1024;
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
  const bool transposed = problem.right.gathered.has_value();
  const bool shares_loads = expected > kFewRows && problem.out.shape[transposed ? 2 : 1] > wgrad::kTileLines;
  return {.expected_rows = expected,
          .m = wgrad::kTileLines,
          .n = wgrad::kTileColumns,
          .k = fp8 ? wgrad::kFp8TileK : wgrad::k16BitTileK,
          .cluster = shares_loads && device.sms > 1 ? 2 : 1,
          .column_clusters =
              ceil_div(static_cast<int>(problem.out.shape[transposed ? 1 : 2]), wgrad::kTileColumns),
          .stages = fp8 ? wgrad::kFp8Stages : wgrad::k16BitStages};
}

}  // namespace tokenyard
