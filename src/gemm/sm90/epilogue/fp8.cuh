// The Epilogue of an FP8 tile: bias and activation, in registers. Each warp finishes its own 16 rows.
#pragma once

#include "gemm/common/activate.h"
#include "gemm/common/cuda/row_sink.cuh"
#include "gemm/sm90/fp8_tile.cuh"

namespace tokenyard::sm90 {

// With kSaves it takes TrainingArgs, and also stores the preactivation.
template <bool kActivated, bool kGated, bool kSaves = false>
class Fp8Epilogue {
  using Layout = Fp8Tile<kGated>;

 public:
  __device__ Fp8Epilogue(const GemmArgs& args, int consumer)
      : all_(args), args_(args.epilogue), consumer_(consumer) {}

  __device__ void begin(const Tile& /*tile*/) const {}

  template <gpu::RowSink Sink>
    requires std::same_as<typename Sink::Place, HalfPlace>
  __device__ __forceinline__ void finish(HalfAcc (&acc)[2], const Tile& tile, Sink& sink) const {
    const int row = Layout::warp_row(all_, tile);
    const RowSpan rows{tile.first_row + row, min(tile.rows - row, kRowUnit)};
    const bool one_half = Layout::takes_one_half(all_, tile);
    const int columns[2] = {Layout::first_column(tile, one_half ? consumer_ : 0),
                            one_half ? args_.n : Layout::first_column(tile, 1)};
    if (rows.count <= 0 || columns[0] >= args_.n) return;
    float weights[2] = {1.0F, 1.0F};
    if (args_.row_weights) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        weights[h] = args_.weight_of(rows.start + min(row_in_warp(h), rows.count - 1));
    }
    if (args_.bias[0]) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        add_bias(acc[half], args_.bias[kGated ? half : 0], tile.group, columns[half], weights);
    }
    if constexpr (kSaves) {
      const auto& training = static_cast<const TrainingArgs&>(all_);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        sink.store_16_bit(acc[half], rows, columns[0], training.saved[half], training.saved_maps[half]);
    }
    if (args_.weigh_bias_only) weights[0] = weights[1] = 1.0F;
    if constexpr (kActivated) {
      with_activation<kGated, true>(args_.activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < kHalfWeights / 2; ++i) {
          acc[0][i] = activate(acc[0][i], acc[1][i]);
          if constexpr (!kGated) acc[1][i] = activate(acc[1][i], 0.0F);
        }
      });
    }
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half) {
      const int column = columns[half];
      if (column >= args_.n) break;
      sink.store(acc[half], {rows, column, weights});
    }
  }

 private:
  __device__ __forceinline__ void add_bias(HalfAcc& acc, const Matrix& bias, int group, int column,
                                           const float (&weights)[2]) const {
    const int lane = gpu::lane_index();
#pragma unroll
    for (int first = 0; first < kHalfWeights; first += gpu::kWarp) {
      const float held = column + first + lane < args_.n ? bias.real(group, column + first + lane) : 0.0F;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = __shfl_sync(gpu::kAllLanes, held, i / 2 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          float& sum = acc[first / 2 + i / 2 * 4 + 2 * h + i % 2];
          sum = fmaf(args_.weigh_bias_only ? weights[h] : 1.0F, value, sum);
        }
      }
    }
  }

  const GemmArgs& all_;
  const gpu::EpilogueArgs& args_;
  int consumer_;
};

}  // namespace tokenyard::sm90
