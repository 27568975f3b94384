// The MainLoop of every swap_ab kernel. It cuts the tiles, loads the weights and picks wgmma's N. A KLoop,
// which is particular to the weights' format, then runs along k.
#pragma once

// wgmma for every multiple of 8 rows, rather than only the common sizes.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gemm/sm90/kernel.cuh"

namespace tokenyard::sm90 {

// multiply<kRows>() runs all of a tile's stages with an N of kRows, which is a multiple of kRowStep.
template <class Loop>
concept KLoop =
    std::constructible_from<Loop, const GemmArgs&, int> &&
    requires(Loop loop, const Tile& tile, Pipeline& pipeline, float (&acc)[Loop::kTile.max_rows / 2]) {
      typename Loop::Scales;
      { Loop::kIn } -> std::convertible_to<DType>;           // The rows' type.
      { Loop::kResultScale } -> std::convertible_to<float>;  // What `acc` must still be multiplied by.
      { Loop::kWeightSize } -> std::convertible_to<int>;  // The bytes of an element of the weights' tensor.
      loop.begin(tile);
      loop.template multiply<Loop::kRowStep>(pipeline, acc);
    };

// The descriptors of the stages' rows, which follow kWeightBytes in each.
template <int kWeightBytes>
class RowDescriptors {
 public:
  __device__ explicit RowDescriptors(const GemmArgs& args)
      : first_(descriptor(gpu::shared_address(&storage()) + args.first_stage + kWeightBytes)),
        stage_step_(args.stage_bytes / 16U),
        line_step_(args.tiling.max_rows * (kLineBytes / 16)) {}

  __device__ std::uint64_t at(const Pipeline& pipeline, int line) const {
    return first_ + (pipeline.stage() * stage_step_ + line * line_step_);
  }

 private:
  std::uint64_t first_;
  std::uint32_t stage_step_;
  std::uint32_t line_step_;
};

// Multiplies the accumulators of each of a thread's two weight rows.
template <int kRows, class Acc>
__device__ __forceinline__ void scale_weight_rows(Acc& acc, float first, float second) {
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) acc[i] *= i / 2 % 2 == 0 ? first : second;
}

template <WeightLayout kWeightLayout, KLoop Inner>
class SwapAbLoop {
 public:
  static constexpr WeightLayout kLayout = kWeightLayout;
  static constexpr DType kIn = Inner::kIn;
  static constexpr float kResultScale = Inner::kResultScale;
  static constexpr TileConfig kTile = Inner::kTile;
  static constexpr int kWeightMaps = kTile.repacked ? 0 : kLayout == WeightLayout::kTransposedGated ? 2 : 1;
  static constexpr int kConsumerRegisters = kTile.consumers == 2 ? 224 : 104;
  static constexpr bool kCanBePrimary = kLayout == WeightLayout::kGated;
  using Scales = typename Inner::Scales;
  using Acc = float[kTile.max_rows / 2];  // In the order of Wgmma.

  __device__ static Tile tile(const Tiling& tiling, const TilePlace& place, int block) {
    return tiling.even_tile(place, block);
  }

  __device__ static void load_weights(const GemmArgs& args, const Tile& tile, int step, std::byte* to,
                                      std::uint64_t* barrier) {
    const int k = step * kTile.weight_line_bytes / Inner::kWeightSize;
    const int column = tile.column * kTile.columns(kLayout == WeightLayout::kGated);
    const std::uint64_t policy = tma::weight_policy(args, tile);
    if constexpr (kLayout == WeightLayout::kGated) {
      cute::SM90_TMA_LOAD_5D::copy(args.weights, barrier, policy, to, k, 0, 0, column / 8, tile.group);
    } else if constexpr (kLayout == WeightLayout::kPlain) {
      cute::SM90_TMA_LOAD_3D::copy(args.weights, barrier, policy, to, k, column, tile.group);
    } else if constexpr (kLayout == WeightLayout::kTransposedGated) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        cute::SM90_TMA_LOAD_3D::copy(&args.weights[half], barrier, policy, to + half * kWgmmaM * kLineBytes,
                                     args.interleaved_columns ? column + half * kWgmmaM : column / 2, k,
                                     tile.group);
    } else {
#pragma unroll
      for (int first = 0; first < kTile.weights; first += kWgmmaM)
        cute::SM90_TMA_LOAD_3D::copy(args.weights, barrier, policy, to + first * kLineBytes, column + first,
                                     k, tile.group);
    }
  }

  __device__ SwapAbLoop(const GemmArgs& args, int consumer)
      : args_(args), consumer_(consumer), inner_(args, consumer) {}

  __device__ __forceinline__ void multiply(Pipeline& pipeline, const Tile& tile, Acc& acc) {
    inner_.begin(tile);
    // A consumer whose columns all lie past the last has nothing to do. In a tall tile it takes the least N
    // instead, since with a way around the wgmmas ptxas would run out of registers and serialise them.
    const int first = tile.column * kTile.weights + consumer_ * kWgmmaM;
    const bool idle = kTile.repacked && first >= args_.epilogue.n * (kLayout == WeightLayout::kGated ? 2 : 1);
    if (idle && kTile.consumers > 2) {
      pipeline.skip(args_.k_steps);
#pragma unroll
      for (float& value : acc) value = 0.0F;
      return;
    }
    multiply_sized(pipeline, idle ? 1 : ceil_div(tile.rows, Inner::kRowStep), acc);
  }

 private:
  // wgmma's N is part of the instruction, so each has its own loop. This finds it by bisection.
  template <int kMin = 1, int kMax = kTile.max_rows / Inner::kRowStep>
  __device__ __forceinline__ void multiply_sized(Pipeline& pipeline, int size, Acc& acc) {
    if constexpr (kMin == kMax) {
      inner_.template multiply<kMin * Inner::kRowStep>(pipeline, acc);
    } else if (constexpr int kMid = (kMin + kMax) / 2; size <= kMid) {
      multiply_sized<kMin, kMid>(pipeline, size, acc);
    } else {
      multiply_sized<kMid + 1, kMax>(pipeline, size, acc);
    }
  }

  const GemmArgs& args_;
  int consumer_;
  Inner inner_;
};

}  // namespace tokenyard::sm90
