#include "gemm/common/tiles.h"

#include <gtest/gtest.h>

#include <vector>

namespace tokenyard {
namespace {

constexpr int kStart = 5;
constexpr int kColumns = 3;

void check_cover(const Tiling& tiling, Tile (Tiling::*cut)(const TilePlace&, int) const, int count) {
  const int columns = kColumns * tiling.cluster;
  std::vector<int> covered(static_cast<std::size_t>(count) * columns);
  for (int index = 0; index < tiling.row_tiles(count) * kColumns; ++index) {
    const Tile leader = (tiling.*cut)({0, kStart, count, index}, 0);
    for (int block = 0; block < tiling.cluster; ++block) {
      const Tile tile = (tiling.*cut)({0, kStart, count, index}, block);
      const int first = tile.first_row - kStart;
      ASSERT_TRUE(tile.rows > 0 && tile.rows <= tiling.max_rows);
      ASSERT_TRUE(tile.rows % kRowUnit == 0 || first + tile.rows == count);
      ASSERT_EQ(tile.whole_group, tile.rows == count);
      ASSERT_EQ(tile.shares_weights, leader.shares_weights);
      ASSERT_TRUE(tile.shares_weights ? tile.column == leader.column : tile.first_row == leader.first_row);
      for (int row = first; row < first + tile.rows; ++row) ++covered.at(row * columns + tile.column);
    }
  }
  ASSERT_EQ(covered, std::vector<int>(covered.size(), 1));
}

TEST(Tiling, CoversEachRowOnceAndPadsOnlyTheLastTile) {
  for (const int max_rows : {32, 128, 256}) {
    for (const int cluster : {1, 2}) {
      for (int count = 1; count < 5000; count += count < 600 ? 1 : 37) {
        check_cover({max_rows, kColumns, cluster}, &Tiling::even_tile, count);
        check_cover({max_rows, kColumns, cluster}, &Tiling::full_tile, count);
      }
    }
  }
}

}  // namespace
}  // namespace tokenyard
