// The RowSource for block-scaled FP8 rows with repacked MXFP4. Each stage comes with its rows'
// scale_ratios(), in the room that the weights leave in their slots. So the weights' own warp never waits for
// the rows.
#pragma once

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm90/mainloop/panel_loader.cuh"
#include "gemm/tma/row_source.cuh"

namespace tokenyard::sm90 {

template <const TileConfig& kConfig>
class RescaledRows : public tma::ContiguousRows<GemmArgs, kConfig.k, 1> {
  static constexpr TileConfig kTile = kConfig;

 public:
  __device__ RescaledRows(const GemmArgs& args, const Tile& tile)
      : tma::ContiguousRows<GemmArgs, kTile.k, 1>(args, tile),
        ratios_(args.row_scales.row(tile.first_row + gpu::lane_index())),
        rows_left_(tile.rows - gpu::lane_index()) {}

  __device__ bool load_scales(const Pipeline& pipeline, int step) const {
    const int lane = gpu::lane_index();
    const int place = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
    const std::byte* from = ratios_.from(step).data;
#pragma unroll
    for (int row = 0; row < kTile.max_rows; row += gpu::kWarp) {
      if (row < rows_left_) gpu::copy_async<4>(pipeline.operands() + offset(row) + place * 4, from + row * 4);
    }
    return rows_left_ > 0;
  }

  // For a consumer, before it multiplies the stage.
  template <int kRows, class Acc>
  __device__ __forceinline__ static void rescale(const Pipeline& pipeline, Acc& acc) {
    const std::uint32_t own = pipeline.operands() + gpu::lane_index() % 4 * 16;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowUnit) {
      const auto four = gpu::in_shared<float4>(own + offset(row));
      const float ratios[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row + i / 4 * 8 < kRows) acc[row / 2 + i] *= ratios[i / 4 * 2 + i % 2];
      }
    }
  }

 private:
  static constexpr int kSlotBytes = PanelLoader<kConfig, WeightLayout::kPlain>::kSlotBytes;
  static constexpr int kWeightBytes = 2 * (kUnitElementBytes + 2 * kPanelRows);
  static constexpr int kRowsASlot = (kSlotBytes - kWeightBytes) / 4;
  static_assert(kRowsASlot % gpu::kWarp == 0 && kTile.max_rows <= kTile.weights / kPanelRows * kRowsASlot);

  // Of the ratios of 16 rows. Among those, each thread of a quad finds its own four together.
  __device__ static constexpr int offset(int first_row) {
    return first_row / kRowsASlot * kSlotBytes + kWeightBytes + first_row % kRowsASlot * 4;
  }

  Row ratios_;  // Of this lane's first row.
  int rows_left_;
};

}  // namespace tokenyard::sm90
