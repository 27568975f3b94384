// The Epilogue of a swap_ab tile: bias, activation and row weights, in registers.
#pragma once

#include "formats/cuda/vec8.cuh"
#include "formats/scaling.h"
#include "gemm/common/activate.h"
#include "gemm/sm90/epilogue/row_values.cuh"
#include "gemm/sm90/epilogue/swap_ab_sink.cuh"

namespace tokenyard::sm90 {

// With kSaves it takes TrainingArgs, and also stores the preactivation.
template <class Loop, class Sink, bool kSaves>
class SwapAbEpilogue {
  using Acc = typename Loop::Acc;
  static constexpr DType kType = gpu::narrower_type(Loop::kIn, Sink::kOut);
  static constexpr int kMaxTileRows = Loop::kTile.max_rows;
  static constexpr bool kGated = Loop::kLayout == WeightLayout::kGated;
  static constexpr bool kFp8Rows = Loop::kIn == DType::kUInt8;
  static constexpr bool kQuantized = Loop::kTile.scaled || kFp8Rows;

 public:
  __device__ SwapAbEpilogue(const GemmArgs& args, int consumer)
      : all_(args), args_(args.epilogue), consumer_(consumer) {}

  __device__ __forceinline__ void begin(const Tile& tile) {
    weights_.before_loop(args_, tile);
    if constexpr (kQuantized) prefetch_columns(tile);
    if constexpr (kFp8Rows) {
      const std::int64_t skipped = tile.group * all_.list.scale_skip;
      row_scales_.load(tile, [&](int row) {
        return *reinterpret_cast<const float*>(all_.row_scales.row(row).data + skipped);
      });
    }
  }

  __device__ __forceinline__ void finish(Acc& acc, const Tile& tile, Sink& sink) {
    const int column = sink.first_column(tile);
    const bool round_to_fp8 = Loop::kTile.rounds_to_fp8 && all_.round_to_fp8;
    if (column >= args_.n && !round_to_fp8) return;
    weights_.after_loop(args_, tile);
    // A bias that takes no weight costs nothing beside the scales.
    const bool bias_with_scales = kQuantized && (kGated || !args_.weighs_bias());
    if constexpr (kQuantized) apply_outer_scales(acc, tile, column, bias_with_scales && args_.bias[0]);
    if (!bias_with_scales && args_.bias[0]) add_bias(acc, tile, column);
    if constexpr (kSaves) {
      const auto& training = static_cast<const TrainingArgs&>(all_);
#pragma unroll
      for (int h = 0; h < 2; ++h)
        sink.store_to(acc, h, tile, column, training.saved[h], training.saved_maps[h], args_.n);
    }
    if (kGated || args_.activated) apply_activation(acc, tile);
    if (args_.weighs_results() || (weighs_late() && weights_.any_late())) weigh_rows(acc, tile);
    if constexpr (Loop::kTile.rounds_to_fp8) {
      if (round_to_fp8) return store_rounded(acc, tile, sink);
    }
    sink.store(acc, {tile, column});
  }

 private:
  // Calls body(i) for the tile's accumulators with h = 0. Accumulator i + 2 is the same row's with h = 1.
  template <class Body>
  __device__ __forceinline__ static void for_each_pair(const Tile& tile, Body body) {
#pragma unroll
    for (int first = 0; first < kMaxTileRows; first += 2 * kRowUnit) {
      if (first >= tile.rows) break;
#pragma unroll
      for (int i = 0; i < kRowUnit / 2; ++i) {
        if (first + i / 2 * 8 < kMaxTileRows) body(first / 2 + i / 2 * 4 + i % 2);
      }
    }
  }

  // The output column of this thread's accumulators with that h. Columns past the last repeat it.
  __device__ int own_column(int first, int h) const {
    return min(first + (kGated ? Sink::warp() * 8 : Sink::warp() * 16 + h * 8) + gpu::lane_index() / 4,
               args_.n - 1);
  }

  // A tile of quantised weights is soon read, so a miss in L2 after the main loop would be much of its time.
  __device__ __forceinline__ void prefetch_columns(const Tile& tile) const {
    const int h = gpu::lane_index() % 2;
    const int column = own_column(tile.column * Loop::kTile.columns(kGated) + consumer_ * Sink::kColumns, h);
    const auto prefetch = [](const std::byte* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); };
    const WeightView& view = all_.views[kGated ? h : 0];
    if (view.planes.of[kOuter]) prefetch(view.line(kOuter, tile.group, column).data);
    if (args_.bias[0]) prefetch(args_.bias[kGated ? h : 0].row(tile.group).from(column).data);
  }

  // Those that hold for a whole weight row, or a whole row.
  __device__ __forceinline__ void apply_outer_scales(Acc& acc, const Tile& tile, int column,
                                                     bool with_bias) const {
    float scales[2];
    float bias[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      scales[h] = all_.views[kGated ? h : 0].outer(tile.group, own_column(column, h)) * Loop::kResultScale;
      bias[h] = with_bias ? bias_of(tile, column, h) : -0.0F;
    }
    for_each_pair(tile, [&](int i) {
      const float of_row = kFp8Rows ? row_scales_.of_acc(i, [](float scale) { return scale; }) : 1.0F;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float& sum = acc[i + 2 * h];
        if constexpr (kFp8Rows) {
          // Of the weights that meet FP8 rows, only FP8 ones have outer scales.
          sum = fmaf(Loop::kTile.scaled ? sum : sum * scales[h], of_row, bias[h]);
        } else {
          sum = fmaf(sum, scales[h], bias[h]);
        }
      }
    });
  }

  __device__ float bias_of(const Tile& tile, int column, int h) const {
    return args_.bias[kGated ? h : 0].real(tile.group, own_column(column, h));
  }

  __device__ __forceinline__ void add_bias(Acc& acc, const Tile& tile, int column) const {
    const float bias[2] = {bias_of(tile, column, 0), bias_of(tile, column, 1)};
    const bool weighted = !kGated && args_.weighs_bias();
    const auto early = [&](float weight) { return args_.early_part<kType>(weight); };
    for_each_pair(tile, [&](int i) {
      const float weight = weighted ? weights_.of_acc(i, early) : 1.0F;
      acc[i] = fmaf(weight, bias[0], acc[i]);
      acc[i + 2] = fmaf(weight, bias[1], acc[i + 2]);
    });
  }

  // A gated result replaces the accumulator with h = 0.
  __device__ __forceinline__ void apply_activation(Acc& acc, const Tile& tile) const {
    const bool swap = kGated && !Loop::kTile.repacked && all_.up_first;
    with_activation<kGated>(args_.activation, [&](auto activate) {
      for_each_pair(tile, [&](int i) {
        acc[i] = activate(swap ? acc[i + 2] : acc[i], swap ? acc[i] : acc[i + 2]);
        if constexpr (!kGated) acc[i + 2] = activate(acc[i + 2], 0.0F);
      });
    });
  }

  __device__ bool weighs_late() const { return !kGated && args_.weighs_late<kType>(); }

  __device__ __forceinline__ void weigh_rows(Acc& acc, const Tile& tile) const {
    const auto part = [&](float weight) {
      return weighs_late() ? gpu::late_factor(weight) : args_.early_part<kType>(weight);
    };
    for_each_pair(tile, [&](int i) {
      const float weight = weights_.of_acc(i, part);
      acc[i] *= weight;
      if constexpr (!kGated) acc[i + 2] *= weight;
    });
  }

  // Half a warp takes one block of a row, which several consumers have worked out.
  __device__ __forceinline__ void store_rounded(const Acc& acc, const Tile& tile, Sink& sink) const {
    constexpr int kColumns = Loop::kTile.columns(kGated);
    sink.template for_each_vec8<kColumns / 8>(acc, tile, [&](int row, bool in_tile, int vec8, auto read) {
      const int column = tile.column * kColumns + vec8 * 8;
      gpu::Vec8 values;
      gpu::unpack_vec8<Sink::kOut>(read(vec8), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = column + i < args_.n ? values[i] : 0.0F;
      const std::uint32_t amax = gpu::max_across(gpu::amax_of(values), block_width(Format::kFp8) / 8);
      gpu::round_to_e4m3(values, block_scale(Format::kFp8, amax, false, 1.0F).divisor);
      if (in_tile && column < args_.n)
        *reinterpret_cast<uint4*>(sink.row(row).data + column * 2) = gpu::pack_vec8<Sink::kOut>(values);
    });
  }

  const GemmArgs& all_;
  const gpu::EpilogueArgs& args_;
  int consumer_;

  RowWeights<kType, Loop> weights_;
  RowValues<kMaxTileRows> row_scales_;
};

template <class Loop, class Sink>
using ForwardEpilogue = SwapAbEpilogue<Loop, Sink, false>;

template <class Loop, class Sink>
using SavingEpilogue = SwapAbEpilogue<Loop, Sink, true>;

}  // namespace tokenyard::sm90
