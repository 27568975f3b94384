// A team encodes the block that it holds into an Operand.
#pragma once

#include "formats/cuda/fp8_block.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm90/wgrad/panel.h"

namespace tokenyard::sm90::wgrad {

using gpu::Block;
using gpu::Team;

static_assert(gpu::kBlockSide == kColumnBlock && gpu::kBlockSide == kPanelColumns);

struct Place {
  RowSpan rows;  // The count may be more than the block's.
  int block;     // Among those of all the groups.
  int panel;     // Across.

  __device__ int own_row(int i) const { return rows.start + Team::first_row() + i; }
  __device__ int own_rows() const { return rows.count - Team::first_row(); }
  __device__ int own_column() const { return panel * kPanelColumns + Team::first_column(); }
};

// Of the first `groups` groups. A whole warp calls it.
__device__ inline int blocks_before(const GroupList& list, int groups) {
  int own = 0;
#pragma unroll 2
  for (int group = gpu::lane_index(); group < groups; group += gpu::kWarp)
    own += ceil_div(list.span(group).count, kColumnBlock);
  return static_cast<int>(__reduce_add_sync(gpu::kAllLanes, own));
}

// `width` counts from the block's first column.
template <DType kType>
__device__ __forceinline__ void store_rows(const Block<kType>& block, const Destination& to,
                                           const Place& place, int width) {
  gpu::BlockCodes found;
  const BlockScale scale = block.encode_rows(found);
  const int panel = to.first_panel + place.panel;
  if (const int own = gpu::lane_index() % 16; own < min(8, place.own_rows()))
    to.scales.row(place.own_row(own)).at<std::uint32_t>(panel) = scale.bits;
  gpu::store_codes(found, to.codes.row(place.rows.start).data + panel * kPanelColumns, to.codes.row_step,
                   place.rows.count, width);
}

__device__ inline Panel& panel_of(const Destination& to, const Place& place) {
  return to.panels.at(place.block, to.first_panel + place.panel);
}

// Once the columns have their scales. The team must sync between two calls.
template <DType kType>
__device__ __forceinline__ void store_lines(Block<kType> block, const Team::Columns& columns, Panel& panel,
                                            const Team& team) {
  gpu::BlockCodes found;
  block.pin();
  block.encode_columns(columns, found);
  team.transpose(found);
  const int row = Team::first_column();
  std::byte* lines = panel.lines + Team::first_row() * kLineBytes + row % 16;
#pragma unroll
  for (int i = 0; i < 8; ++i) *reinterpret_cast<uint2*>(lines + gpu::swizzled(i, row / 16)) = found[i];
}

template <DType kType>
__device__ __forceinline__ void store_columns(const Block<kType>& block, const Destination& to,
                                              const Place& place, const Team& team) {
  Panel& panel = panel_of(to, place);
  Team::Columns& columns = team.storage().columns;
  block.post_amaxes(columns);
  team.sync();
  if (const int column = Team::thread(); column < kPanelColumns)
    panel.scales[Panel::scale_index(column)] = block.find_scale(columns, column);
  team.sync();
  store_lines(block, columns, panel, team);
}

}  // namespace tokenyard::sm90::wgrad
