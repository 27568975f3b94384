// The tiles of Hopper's kernels. It needs no CUDA, since select_kernel() reads it too. There are two kinds.
//
// A *swap_ab* tile has weight rows as wgmma's A operand, and a group's rows as its B, whose N may be any
// multiple of 8. So groups need no padding, and quantised weights can be unpacked in registers.
//
// An *FP8* tile is 128 rows by two halves of 128 weight rows. A thread then has few scales to apply, and a
// warp holds whole blocks of the result, which it can quantise.
#pragma once

#include "gemm/plan.h"
#include "gemm/tma/tile_config.h"

namespace tokenyard::sm90 {

using tma::kLineBytes;
using tma::kWarpgroup;
using tma::TileConfig;

inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kBufferBytes = kSharedBytes - tma::kBarrierBytes;

// The rows of wgmma's A operand. Each consumer takes that many.
inline constexpr int kWgmmaM = 64;

inline constexpr int kFp8ScaleBytes = (128 + 4) * 4;
inline constexpr int kHalfWeights = 128;  // In each half of an FP8 tile.

// A *tall* swap_ab tile keeps the tensor cores busy. A stage has one line of each row.
constexpr TileConfig tall_tile(int weight_bits, int row_bits, bool scaled = true) {
  const int k = kLineBytes * 8 / row_bits;
  return {.consumers = 2,
          .weights = 128,
          .max_rows = 256,
          .k = k,
          .weight_line_bytes = k * weight_bits / 8,
          .row_lines = 1,
          .staging_bytes = 32 * 1024,
          .scaled = scaled};
}

// With few rows, unpacking the weights is most of the work. A *short* tile has more warps to hide its waits.
inline constexpr int kShortRows = 80;

constexpr TileConfig short_tile(int weight_bits, int row_bits) {
  constexpr int kK = 128;
  return {.consumers = 4,
          .weights = 256,
          .max_rows = kShortRows,
          .k = kK,
          .weight_line_bytes = kK * weight_bits / 8,
          .row_lines = kK * row_bits / 8 / kLineBytes,
          .staging_bytes = 24 * 1024,
          .scaled = true,
          .rounds_to_fp8 = row_bits == 16};
}

// A weight row's line has room for the most scales and zero points that any format has. A tall tile may take
// two wgmmas for each A operand, so that groups of about 256 rows unpack their weights only once.
constexpr TileConfig for_panels(TileConfig config) {
  config.weight_line_bytes = config.k * 5 / 8;
  config.repacked = true;
  if (config.max_rows > kShortRows) config.max_rows = 288;
  return config;
}

constexpr TileConfig with_row_scales(TileConfig config) {
  config.rescales_rows = true;
  return config;
}

inline constexpr TileConfig k16Bit = tall_tile(16, 16, false);
inline constexpr TileConfig kFp8Row = tall_tile(8, 8, false);
inline constexpr TileConfig kTall8Bit = tall_tile(8, 16);
inline constexpr TileConfig kShort8Bit = short_tile(8, 16);
inline constexpr TileConfig kTall4Bit = tall_tile(4, 16);
inline constexpr TileConfig kShort4Bit = short_tile(4, 16);
inline constexpr TileConfig kTall4BitFp8 = tall_tile(4, 8);
inline constexpr TileConfig kShort4BitFp8 = short_tile(4, 8);
inline constexpr TileConfig kTallRepacked = for_panels(kTall4Bit);
inline constexpr TileConfig kShortRepacked = for_panels(kShort4Bit);
inline constexpr TileConfig kTallRepackedFp8 = for_panels(kTall4BitFp8);
inline constexpr TileConfig kShortRepackedFp8 = for_panels(kShort4BitFp8);
inline constexpr TileConfig kTallRepackedFp8Blocks = with_row_scales(kTallRepackedFp8);
inline constexpr TileConfig kShortRepackedFp8Blocks = with_row_scales(kShortRepackedFp8);

// A tall tile on its side, for many gathered rows. See gathering/loop.cuh.
inline constexpr TileConfig kGathering{.consumers = 2,
                                       .weights = 256,
                                       .max_rows = 128,
                                       .k = 64,
                                       .weight_line_bytes = 128,
                                       .row_lines = 1,
                                       .staging_bytes = 32 * 1024,
                                       .scaled = false,
                                       .gathers = true};

// The kernel that applies a derivative has a warpgroup for that.
inline constexpr int kGatheringDerivativeThreads = kGathering.threads() + kWarpgroup;

inline constexpr TileConfig kFp8{.consumers = 2,
                                 .weights = 2 * kHalfWeights,
                                 .max_rows = 128,
                                 .k = 128,
                                 .weight_line_bytes = 128,
                                 .row_lines = 1,
                                 .staging_bytes = 32 * 1024,
                                 .scaled = true,
                                 .loads_row_scales = true};

// `rows` is the most that a tile is to have.
inline const TileConfig& config_of(KernelKind kernel, int rows) {
  const bool tall = rows > kShortRows;
  switch (kernel) {
    case KernelKind::kHopper8Bit: return tall ? kTall8Bit : kShort8Bit;
    case KernelKind::kHopper4Bit: return tall ? kTall4Bit : kShort4Bit;
    case KernelKind::kHopper4BitFp8: return tall ? kTall4BitFp8 : kShort4BitFp8;
    case KernelKind::kHopperRepacked: return tall ? kTallRepacked : kShortRepacked;
    case KernelKind::kHopperRepackedFp8: return tall ? kTallRepackedFp8 : kShortRepackedFp8;
    case KernelKind::kHopperRepackedFp8Blocks: return tall ? kTallRepackedFp8Blocks : kShortRepackedFp8Blocks;
    case KernelKind::kHopperFp8Row: return kFp8Row;
    case KernelKind::kHopperFp8: return kFp8;
    case KernelKind::kHopperGathering: return kGathering;
    default: return k16Bit;
  }
}

inline const TileConfig& config_of(const KernelPlan& plan) { return config_of(plan.kernel, plan.tiles.m); }

inline int threads_of(const KernelPlan& plan) {
  const bool derivative = plan.kernel == KernelKind::kHopperGathering && plan.layout != WeightLayout::kGated;
  return derivative ? kGatheringDerivativeThreads : config_of(plan).threads();
}

// The weight gradient. A tile is lines by columns of the result, and k counts a group's rows.
namespace wgrad {
inline constexpr int kConsumers = 2;
inline constexpr int kTileLines = kConsumers * kWgmmaM;
inline constexpr int kTileColumns = 256;
inline constexpr int k16BitTileK = 64;
inline constexpr int k16BitStages = 4;
inline constexpr int kFp8TileK = 128;
inline constexpr int kFp8Stages = 4;
}  // namespace wgrad

}  // namespace tokenyard::sm90
