// How the GPU kernels cut groups into tiles. None of this changes the order of any sum, and so the bits.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tokenyard {

// Tiles are whole multiples of this many rows, but for a group's last.
inline constexpr int kRowUnit = 16;

struct Tile {
  int group;
  int first_row;
  int rows;
  int column;  // In tiles.
};

// The most rows in a tile. Smaller tiles leave room for more weights in flight, which is what few rows need.
inline int choose_tile_rows(std::int64_t expected_rows) {
  if (expected_rows <= 32) return 64;
  return expected_rows <= 80 ? 128 : 256;
}

struct Tiling {
  int max_rows;
  int columns;  // Tiles across the output.

  TY_HD int row_tiles(int count) const { return ceil_div(count, max_rows); }

  // A group's rows are split evenly: 585 become 208 + 192 + 185, so that no tile is mostly padding. Tiles are
  // numbered down bands of a few rows, so that those running together share their operands in L2.
  TY_HD Tile tile(int group, int start, int count, int index) const {
    constexpr int kBand = 8;
    const int tiles = row_tiles(count);
    const int top = index / (kBand * columns) * kBand;
    const int height = tiles - top < kBand ? tiles - top : kBand;
    const int in_band = index - top * columns;
    const int row_tile = top + in_band % height;

    const int units = ceil_div(count, kRowUnit);
    const int larger = units % tiles;
    const int offset = (units / tiles * row_tile + (row_tile < larger ? row_tile : larger)) * kRowUnit;
    const int rows = (units / tiles + (row_tile < larger ? 1 : 0)) * kRowUnit;
    return {group, start + offset, rows < count - offset ? rows : count - offset, in_band / height};
  }
};

}  // namespace tokenyard
