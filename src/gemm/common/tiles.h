// How the GPU kernels cut groups into tiles. None of this changes the order of any sum, so it changes no
// bits.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tokenyard {

// Tiles are whole multiples of this many rows, but for a group's last.
inline constexpr int kRowUnit = 16;

// The index-th tile of a group. For a cluster, it stands for one tile in each of its blocks.
struct TilePlace {
  int group;
  int start;
  int count;
  int index;
};

struct alignas(16) Tile {
  int first_row;
  int rows;
  int column;  // In tiles.
  std::int16_t group;
  bool whole_group;     // It has all its group's rows, so no other tile reads its weights.
  bool shares_weights;  // With the other block of its cluster, rather than rows.
};

struct Tiling {
  int max_rows;
  int columns;      // Clusters across the output.
  int cluster = 1;  // Blocks that work side by side, 1 or 2.

  TY_HD int row_tiles(int count) const { return ceil_div(count, max_rows); }

  // A group's rows are split evenly: 585 become 208 + 192 + 185, so that no tile is mostly padding. A
  // cluster's blocks share their rows.
  TY_HD Tile even_tile(const TilePlace& place, int block = 0) const {
    const int tiles = row_tiles(place.count);
    if (tiles == 1) return whole_group_tile(place, block);
    const auto [row_tile, column] = cell(tiles, place.index);
    const int units = ceil_div(place.count, kRowUnit);
    const int larger = units % tiles;
    const int offset = (units / tiles * row_tile + least(row_tile, larger)) * kRowUnit;
    const int rows = (units / tiles + (row_tile < larger ? 1 : 0)) * kRowUnit;
    return {place.start + offset,
            least(rows, place.count - offset),
            column * cluster + block,
            group_of(place),
            false,
            false};
  }

  // All tiles but a group's last are full. A cluster's blocks take two of them and share their weights,
  // or share the rows of an odd one out.
  TY_HD Tile full_tile(const TilePlace& place, int block = 0) const {
    const int tiles = row_tiles(place.count);
    if (tiles == 1) return whole_group_tile(place, block);
    const auto [entry, column] = cell(tiles, place.index);
    const bool paired = cluster == 2 && (entry | 1) < tiles;
    const int offset = (paired ? entry / 2 * 2 + block : entry) * max_rows;
    return {place.start + offset,
            least(max_rows, place.count - offset),
            column * cluster + (paired ? entry % 2 : block),
            group_of(place),
            false,
            paired};
  }

 private:
  struct Cell {
    int row;
    int column;
  };

  TY_HD static int least(int a, int b) { return a < b ? a : b; }

  TY_HD static std::int16_t group_of(const TilePlace& place) {
    return static_cast<std::int16_t>(place.group);
  }

  TY_HD Tile whole_group_tile(const TilePlace& place, int block) const {
    return {place.start, place.count, place.index * cluster + block, group_of(place), true, false};
  }

  // Tiles are numbered down bands of a few rows, so that those running together share their operands in L2.
  // The last band takes what is left over, rather than leave it to read all the weights again.
  TY_HD Cell cell(int tiles, int index) const {
    constexpr int kBand = 8;
    const int last_top = tiles < kBand ? 0 : (tiles + kBand / 2 - 1) / kBand * kBand - kBand;
    const int top = least(index / columns / kBand * kBand, last_top);
    const int height = top == last_top ? tiles - top : kBand;
    const int in_band = index - top * columns;
    return {top + in_band % height, in_band / height};
  }
};

}  // namespace tokenyard
