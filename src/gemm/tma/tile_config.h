// The sizes of a kernel that loads its stages by TMA. It needs no CUDA, since select_kernel() reads it too.
#pragma once

#include "core/portable.h"

namespace tokenyard::tma {

// Shared memory holds operands in lines of this many bytes, which is the span of TMA's widest swizzle.
inline constexpr int kLineBytes = 128;
inline constexpr int kWarpgroup = 128;  // Threads.

// Shared memory holds results on their way out, then stages, then scales, and last these bytes of barriers.
inline constexpr int kBarrierBytes = 512;
inline constexpr int kMaxStages = 10;

// A TMA box has a fixed size, so a tile's rows load as a sum of boxes of 8, 16, ... 256 rows.
inline constexpr int kRowBoxes = 6;

// What is fixed when a main loop is compiled. A TilePlan has what is chosen for each call.
struct TileConfig {
  int consumers;  // Warpgroups that multiply.
  int weights;    // Weight rows in a tile.
  int max_rows;
  int k;  // Of one stage.
  int weight_line_bytes;
  int row_lines;                  // In a stage, for each of the tile's rows.
  int staging_bytes;              // For the results.
  bool scaled;                    // Stages come with scales. A second producer warp loads them.
  bool rounds_to_fp8 = false;     // The epilogue has the code for GemmProblem::round_to_fp8.
  bool loads_row_scales = false;  // The rows' scales too.
  bool repacked = false;          // The weights come in panels, with their scales.
  bool rescales_rows = false;     // The accumulators count in units of each row's current block scale.
  bool gathers = false;           // Two more producer warps gather the rows.

  TY_HD constexpr int threads() const { return (1 + consumers) * kWarpgroup; }
  TY_HD constexpr int producers() const { return 1 + (scaled ? 1 : 0) + (gathers ? 2 : 0); }
  TY_HD constexpr int weight_bytes() const { return weights * weight_line_bytes; }
  TY_HD constexpr int subtile_rows() const { return staging_bytes / 512; }  // Stored together, with swap_ab.
  TY_HD constexpr int columns(bool gated) const { return gated ? weights / 2 : weights; }  // Of the output.
};

}  // namespace tokenyard::tma
