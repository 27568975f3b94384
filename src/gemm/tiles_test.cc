#include "gemm/tiles.h"

#include <gtest/gtest.h>

#include <vector>

namespace tokenyard {
namespace {

TEST(Tiling, CoversEachRowOnceAndPadsOnlyTheLastTile) {
  constexpr int kStart = 5;
  constexpr int kColumns = 3;
  for (const int max_rows : {64, 128, 256}) {
    const Tiling tiling{max_rows, kColumns};
    for (int count = 1; count < 5000; count += count < 600 ? 1 : 37) {
      std::vector<int> covered(static_cast<std::size_t>(count) * kColumns);
      for (int index = 0; index < tiling.row_tiles(count) * kColumns; ++index) {
        const Tile tile = tiling.tile(0, kStart, count, index);
        const int first = tile.first_row - kStart;
        ASSERT_TRUE(tile.rows > 0 && tile.rows <= max_rows);
        ASSERT_TRUE(tile.rows % kRowUnit == 0 || first + tile.rows == count);
        for (int row = first; row < first + tile.rows; ++row) ++covered.at(row * kColumns + tile.column);
      }
      ASSERT_EQ(covered, std::vector<int>(covered.size(), 1));
    }
  }
}

}  // namespace
}  // namespace tokenyard
