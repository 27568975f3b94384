// The main loop for repacked weights. Each thread unpacks its part of wgmma's A operand in registers.
//
// As in loop_unpacking.cuh, each turn of a loop waits for all its wgmmas.
#pragma once

#include "gemm/sm90/mainloop/swap_ab.cuh"
// After swap_ab.cuh, which configures CuTe.
#include "gemm/sm90/mainloop/panel_loader.cuh"
#include "gemm/sm90/mainloop/panel_unpackers.cuh"
#include "gemm/sm90/mainloop/rescaled_rows.cuh"

namespace tokenyard::sm90 {

template <PanelUnpacker Unpack, const TileConfig& kConfig, WeightLayout kLayout>
class KLoopRepacked {
 public:
  static constexpr DType kIn = Unpack::kIn;
  static constexpr float kResultScale = kIn == DType::kUInt8 ? 1.0F : Unpack::kResultScale;
  static constexpr TileConfig kTile = kConfig;
  static constexpr int kWeightSize = 1;
  static constexpr int kRowStep = kTile.max_rows < 128 ? 8 : kRowUnit;
  using Scales = PanelLoader<kConfig, kLayout>;

  __device__ KLoopRepacked(const GemmArgs& args, int consumer) : args_(args), descriptors_(args) {
    const int warp = static_cast<int>(threadIdx.x) % kWarpgroup / gpu::kWarp;
    const int row = warp * (kGated ? 8 : 16) + gpu::lane_index() / 4;
    const bool apart = Scales::lie_apart(args);
    const int slot = apart ? consumer / 2 * 2 : consumer;
    const int first = apart ? consumer % 2 * kPanelRows / 2 + row : (kGated ? 2 : 1) * row;
    const UnitLayout& layout = args.panels.layout;
    rows_[0] = {layout, slot * kSlotBytes, first, Unpack::kWideBlocks};
    rows_[1] = {layout, (slot + (apart ? 1 : 0)) * kSlotBytes, first + (kGated ? (apart ? 0 : 1) : 8),
                Unpack::kWideBlocks};
    for (PanelRow& own : rows_) {
      for (std::uint32_t* word : {&own.elements, &own.scales}) *word = gpu::held(*word);
      if constexpr (Unpack::kWideBlocks) {
        for (std::uint32_t* word : {&own.zero_points, &own.scale_digits, &own.zero_point_digits})
          *word = gpu::held(*word);
      }
    }
  }

  __device__ void begin(const Tile& /*tile*/) const {}

  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply(Pipeline& pipeline, Acc& acc) const {
    if constexpr (kTile.row_lines == 1) {
      multiply_lines<kRows>(pipeline, acc);
    } else {
      multiply_pairs_of_lines<kRows>(pipeline, acc);
    }
    if constexpr (kTile.consumers > 2) {
      // So that the loop need not keep them.
#pragma unroll
      for (int i = kRows / 2; i < kTile.max_rows / 2; ++i) acc[i] = 0.0F;
    }
  }

 private:
  using Line = PanelLine<Unpack>;
  template <int kRows>
  using Mma = Wgmma<Element<kIn>, kRows, gmma::Major::K, gmma::Major::K, typename Unpack::Weight>;

  static constexpr bool kGated = kLayout == WeightLayout::kGated;
  static constexpr int kUnits = kTile.k / kUnitWidth;
  static constexpr int kSlotBytes = Scales::kSlotBytes;

  // The consumers take turns on the tensor cores. Each reads its next stage while its wgmmas run.
  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply_lines(Pipeline& pipeline, Acc& acc) const {
    float units[2] = {1.0F, 1.0F};
    int step = 0;
    Line line;
    read(pipeline, 0, 0, line);
#pragma unroll 1
    do {
      const int stage = pipeline.stage();
      typename Line::Fragments fragments;
      line.unpack(fragments);
      change_units<kRows>(line, units, acc);
      if constexpr (kTile.rescales_rows) RescaledRows<kConfig>::template rescale<kRows>(pipeline, acc);
      Mma<kRows>::pin(acc);
      start<kRows>(pipeline, 0, fragments, step == 0, acc);
      pipeline.advance();
      if (++step < args_.k_steps) pipeline.await_full();
      read(pipeline, step, 0, line);  // After a tile's last stage, nothing uses it.
      cute::warpgroup_wait<0>();
      Mma<kRows>::pin(acc);
      pipeline.release(stage);
    } while (step < args_.k_steps);
    if constexpr (Line::kFp8)
      scale_weight_rows<kRows>(acc, units[0] * Unpack::kResultScale, units[1] * Unpack::kResultScale);
  }

  // For a short tile of 16-bit rows. Where there are registers for it, the second line is unpacked
  // while the first is multiplied.
  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply_pairs_of_lines(Pipeline& pipeline, Acc& acc) const {
    constexpr int kAhead = kRows <= 64 ? 1 : 0;
    int step = 0;
    Line line;
#pragma unroll 1
    do {
      pipeline.await_full();
      typename Line::Fragments fragments[1 + kAhead];
#pragma unroll
      for (int index = 0; index < kTile.row_lines; ++index) {
        read(pipeline, step, index, line);
        line.unpack(fragments[index * kAhead]);
        if (index == 0) Mma<kRows>::pin(acc);
        start<kRows>(pipeline, index, fragments[index * kAhead], step == 0 && index == 0, acc);
        if (index >= kAhead) cute::warpgroup_wait<0>();
      }
      Mma<kRows>::pin(acc);
      pipeline.release(pipeline.stage());
      pipeline.advance();
    } while (++step < args_.k_steps);
  }

  // A last stage with only one unit takes it twice. The rows are zeros there.
  __device__ __forceinline__ void read(const Pipeline& pipeline, int step, int index, Line& line) const {
    const PanelArgs& all = args_.panels;
#pragma unroll
    for (int i = 0; i < Line::kUnits; ++i) {
      const int number = step * kUnits + index + i;
      const int offset = index + i == 1 && number < all.units ? all.unit_starts[1] : 0;
      line.load(all.layout, all.scale_type, rows_, i, number, pipeline.operands() + offset);
    }
  }

  // The accumulators count in the units of the line that they last took.
  template <int kRows, class Acc>
  __device__ __forceinline__ static void change_units(const Line& line, float (&units)[2], Acc& acc) {
    if constexpr (Line::kFp8) {
      const float next[2] = {line.unit(0), line.unit(1)};
      if constexpr (Unpack::kRescales)
        scale_weight_rows<kRows>(acc, __fdividef(units[0], next[0]), __fdividef(units[1], next[1]));
      units[0] = next[0];
      units[1] = next[1];
    }
  }

  template <int kRows, class Acc>
  __device__ __forceinline__ void start(const Pipeline& pipeline, int line,
                                        const typename Line::Fragments& fragments, bool zero_init,
                                        Acc& acc) const {
    Mma<kRows>::start_line(acc, fragments, descriptors_.at(pipeline, line), zero_init);
  }

  const GemmArgs& args_;
  RowDescriptors<kTile.weight_bytes()> descriptors_;
  PanelRow rows_[2];
};

template <class Unpack, const TileConfig& kConfig, WeightLayout kLayout>
using LoopRepacked = SwapAbLoop<kLayout, KLoopRepacked<Unpack, kConfig, kLayout>>;

}  // namespace tokenyard::sm90
