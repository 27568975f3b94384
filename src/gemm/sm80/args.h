// What the host hands to the portable kernel.
//
// A tile is 128 rows by 256 weight rows, and each of 8 warps takes 64 by 64. With a gate, a warp's weight
// rows are 32 of the gate and the same 32 of the up projection.
#pragma once

#include <cstdint>

#include "gemm/common/cuda/args.h"

namespace tokenyard::sm80 {

// How weights reach shared memory.
enum class Source : std::uint8_t {
  kLines,      // cp.async, from lines along k.
  kColumns,    // cp.async, from lines along n.
  kRegisters,  // Widened on the way, from any format and layout.
};

inline constexpr int kTileRows = 128;
inline constexpr int kTileWeights = 256;
inline constexpr int kTileK = 64;
inline constexpr int kWarpSide = 64;
inline constexpr int kThreads = 256;
inline constexpr int kRowsBytes = kTileRows * kTileK * 2;
inline constexpr int kStageBytes = kRowsBytes + kTileWeights * kTileK * 2;
inline constexpr int kMaxStages = 4;  // An A100 has room for 3, and an L40S for 2.

struct GemmArgs {
  SpanList list;
  Tiling tiling;
  int k;
  int stages;
  bool vec8s;  // Whether quantised weights can be read 8 at a time.
  Matrix rows;
  WeightView weights[2];  // The gate and the up projection, or else the same twice.
  gpu::EpilogueArgs epilogue;

  // The output column of one of a tile's weight rows. Its weights are those of `part_of`.
  TY_HD int column_of(const Tile& tile, int row) const {
    return epilogue.gated ? tile.column * (kTileWeights / 2) + row / 64 * 32 + row % 32
                          : tile.column * kTileWeights + row;
  }
  TY_HD static int part_of(int row) { return row / 32 % 2; }
};

}  // namespace tokenyard::sm80
