// What the host hands to the portable GEMM kernel.
#pragma once

#include "gemm/common/cuda/args.h"
#include "gemm/sm80/tile_configs.h"

namespace tokenyard::sm80 {

struct GemmArgs {
  SpanList list;
  Tiling tiling;
  int k;
  int stages;
  bool loads_vec8;  // As in KernelPlan.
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
