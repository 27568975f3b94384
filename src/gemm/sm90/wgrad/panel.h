// An operand of the FP8 weight gradient. The tensor cores take FP8 only if it is contiguous along the sum, so
// it is transposed into panels: 128 columns of one block of a group's rows, laid out as a stage wants them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gemm/common/fp8_operands.h"
#include "gemm/common/gradient_passes.h"
#include "gemm/sm90/tile_configs.h"

namespace tokenyard::sm90::wgrad {

inline constexpr int kPanelColumns = 128;
static_assert(kColumnBlock == kFp8TileK && kColumnBlock == kLineBytes && kPanelColumns == kTileLines);

struct Panel {
  std::byte lines[kPanelColumns * kLineBytes];  // One for each column, swizzled.
  float scales[kPanelColumns];

  // Where a column's scale lies. A thread's accumulators have two of every 8 columns, and so find four of
  // their scales side by side.
  TY_HD static int scale_index(int column) {
    return column / 16 * 16 + column / 2 % 4 * 4 + column / 8 % 2 * 2 + column % 2;
  }
};

// By block, then across the operand. Groups that overlap may have more blocks than there is room for.
struct Panels {
  Panel* all = nullptr;
  int blocks = 0;
  int across = 0;

  Panels() = default;

  // From bytes of [blocks, across, sizeof(Panel)].
  explicit Panels(const Tensor& memory)
      : all(memory.as<Panel>()),
        blocks(static_cast<int>(memory.shape[0])),
        across(static_cast<int>(memory.shape[1])) {}

  TY_HD Panel& at(int block, int panel) const { return all[std::int64_t{block} * across + panel]; }
  TY_HD int blocks_of(int count, int first_block) const {
    return std::max(0, std::min(ceil_div(count, kColumnBlock), blocks - first_block));
  }
};

// An Operand, from one of its panels on.
struct Destination {
  Matrix codes, scales;  // Optional.
  Panels panels;
  int first_panel = 0;

  Destination() = default;
  explicit Destination(const Operand& to, int first = 0)
      : codes(to.rows.data), scales(to.rows.scales), panels(to.columns.panels), first_panel(first) {}
};

// For [capacity, width] values of `dtype`, in that many groups.
Operand allocate_operand(std::int64_t capacity, std::int64_t groups, int width, DType dtype, bool with_rows,
                         Device device, const Context& context);

}  // namespace tokenyard::sm90::wgrad
