// What the host hands to the Hopper kernels. There are two kinds of tile.
//
// A *turned* tile has weight rows as wgmma's fixed operand, and a group's rows as its N, which may be any
// multiple of 8. So groups need no padding, and 4-bit weights can be unpacked in registers.
//
// An *FP8* tile is 128 rows by two halves of 128 weight rows. A thread then has few scales to apply, and a
// warp holds whole blocks of the result, which it can quantise.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "gemm/common/cuda/args.h"

namespace tokenyard::sm90 {

enum class WeightLayout : std::uint8_t {
  kPlain,       // Contiguous along k.
  kTransposed,  // Contiguous along n.
  kGated,       // Two plain ones. A swap_ab tile alternates 8 rows of each, so one thread holds gate and up.
  kTransposedGated,  // Two transposed ones. A tile has 64 rows of each, or 128 that alternate in memory.
};

inline constexpr int kLineBytes = 128;  // Of a row in a stage, and the span of the swizzle.
inline constexpr int kWarpgroup = 128;

// Of wgmma's fixed operand. Each consumer, a warpgroup, takes that many.
inline constexpr int kWgmmaM = 64;

// Shared memory holds results on their way out, then stages, then scales, and last the barriers.
inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kBufferBytes = kSharedBytes - 512;
inline constexpr int kMaxStages = 10;

// A box has a fixed size, so a tile's rows load as a sum of boxes of 8, 16, ... 256 rows.
inline constexpr int kRowBoxes = 6;

// The tiles and stages of one kind of product.
struct TileConfig {
  int consumers;
  int weights;  // Rows of them in a tile.
  int max_rows;
  int depth;  // Of k in a stage.
  int weight_line_bytes;
  int row_lines;      // For each of the tile's rows.
  int staging_bytes;  // For the results.
  bool scaled;        // Scales come too, by a second loader unless it is `permuted`.
  bool permuted;      // Two warps reorder the rows before the consumers see them.

  TY_HD constexpr int threads() const { return (1 + consumers) * kWarpgroup; }
  TY_HD constexpr int producers() const { return scaled && !permuted ? 2 : 1; }
  TY_HD constexpr int pipeline_bytes() const { return kBufferBytes - staging_bytes; }
  TY_HD constexpr int weight_bytes() const { return weights * weight_line_bytes; }
  TY_HD constexpr int subtile_rows() const { return staging_bytes / 512; }  // Stored together, if turned.
  TY_HD constexpr int columns(bool gated) const { return gated ? weights / 2 : weights; }  // Of the output.
};

inline constexpr int kScaleChunkBytes = 16;  // Bytes of a 4-bit weight row's scales that are loaded together.
inline constexpr int kFp8ScaleBytes = (128 + 4) * 4;
inline constexpr int kHalfWeights = 128;  // In each half of an FP8 tile.

inline constexpr TileConfig k16Bit{.consumers = 2,
                                   .weights = 128,
                                   .max_rows = 256,
                                   .depth = 64,
                                   .weight_line_bytes = 128,
                                   .row_lines = 1,
                                   .staging_bytes = 32 * 1024,
                                   .scaled = false,
                                   .permuted = false};

// Unpacking is most of the work, and needs more warps to hide its waits.
inline constexpr TileConfig k4Bit{.consumers = 4,
                                  .weights = 256,
                                  .max_rows = 80,
                                  .depth = 128,
                                  .weight_line_bytes = 64,
                                  .row_lines = 2,
                                  .staging_bytes = 24 * 1024,
                                  .scaled = true,
                                  .permuted = true};

inline constexpr TileConfig kFp8{.consumers = 2,
                                 .weights = 2 * kHalfWeights,
                                 .max_rows = 128,
                                 .depth = 128,
                                 .weight_line_bytes = 128,
                                 .row_lines = 1,
                                 .staging_bytes = 32 * 1024,
                                 .scaled = true,
                                 .permuted = false};

struct GemmArgs {
  SpanList list;
  Tiling tiling;
  int k_steps;
  int stages;
  int stage_bytes;
  int first_stage;  // This and the next are offsets in shared memory.
  int first_scales;
  int scale_slots;
  int scale_bytes;  // In a slot.
  int scale_count;  // In a row.
  int* counter;     // Starts at zero. If there is one, clusters claim their tiles as they come free.
  PdlRole pdl_role;
  bool up_first;  // A tensor map's strides are positive, so the weight at the lower address is first.
  bool interleaved_columns;  // As in kTransposedGated.
  bool round_to_fp8;         // As in GemmProblem.
  bool evict_weights_first;  // Whether L2 lets go of weights first, where only one tile reads them.
  bool split;                // FP8: whether either half spans two blocks of scales, and
  int splits[2];             // how many of a half's weight rows lie in its first block of scales.
  gpu::EpilogueArgs epilogue;
  WeightView views[2];
  Matrix row_scales;

  CUtensorMap weights[2];  // Some tiles have a second half.
  CUtensorMap rows[kRowBoxes];
  CUtensorMap out[2];  // For 16 rows, and for a swap_ab tile's batch of them.
};

// For the two epilogues that only training has. Each uses its own part.
struct TrainingArgs : GemmArgs {
  Derivative derivative;
  Matrix saved_gate[2];  // In the order of `views`.
  CUtensorMap saved_maps[2][2];
};

// Each pair of rows' type and weights' format is compiled in a file of its own.
template <DType kType, Format kFormat>
const gpu::Kernel<GemmArgs>& swap_ab_kernel(WeightLayout layout);

// Gated weights keep their products, and transposed ones take a derivative.
template <DType kType>
const gpu::Kernel<TrainingArgs>& training_kernel(WeightLayout layout);

const gpu::Kernel<GemmArgs>& fp8_kernel(bool activated, bool gated);

}  // namespace tokenyard::sm90
