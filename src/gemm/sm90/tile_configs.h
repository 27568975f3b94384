// The tiles of Hopper's kernels. It needs no CUDA, since select_kernel() reads it too. There are two kinds.
//
// A *swap_ab* tile has weight rows as wgmma's A operand, and a group's rows as its B, whose N may be any
// multiple of 8. So groups need no padding, and 4-bit weights can be unpacked in registers.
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

inline constexpr int kScaleChunkBytes = 16;  // Of a 4-bit weight row's scales, which are loaded together.
inline constexpr int kFp8ScaleBytes = (128 + 4) * 4;
inline constexpr int kHalfWeights = 128;  // In each half of an FP8 tile.

inline constexpr TileConfig k16Bit{.consumers = 2,
                                   .weights = 128,
                                   .max_rows = 256,
                                   .k = 64,
                                   .weight_line_bytes = 128,
                                   .row_lines = 1,
                                   .staging_bytes = 32 * 1024,
                                   .scaled = false,
                                   .permuted = false};

// Unpacking is most of the work, and needs more warps to hide its waits.
inline constexpr TileConfig k4Bit{.consumers = 4,
                                  .weights = 256,
                                  .max_rows = 80,
                                  .k = 128,
                                  .weight_line_bytes = 64,
                                  .row_lines = 2,
                                  .staging_bytes = 24 * 1024,
                                  .scaled = true,
                                  .permuted = true};

inline constexpr TileConfig kFp8{.consumers = 2,
                                 .weights = 2 * kHalfWeights,
                                 .max_rows = 128,
                                 .k = 128,
                                 .weight_line_bytes = 128,
                                 .row_lines = 1,
                                 .staging_bytes = 32 * 1024,
                                 .scaled = true,
                                 .permuted = false};

inline const TileConfig& config_of(KernelKind kernel) {
  if (kernel == KernelKind::kHopperFp8) return kFp8;
  return kernel == KernelKind::kHopper4Bit ? k4Bit : k16Bit;
}

// The weight gradient. A tile is lines by columns of the result, and k counts a group's rows.
namespace wgrad {
inline constexpr int kConsumers = 2;
inline constexpr int kTileLines = kConsumers * kWgmmaM;
inline constexpr int kTileColumns = 256;
inline constexpr int k16BitTileK = 64;
inline constexpr int k16BitStages = 4;
inline constexpr int kFp8TileK = 128;
inline constexpr int kFp8Stages = 3;
}  // namespace wgrad

}  // namespace tokenyard::sm90
