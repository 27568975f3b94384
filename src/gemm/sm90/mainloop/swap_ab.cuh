// What the products with swap_ab tiles share: all but the main loop and the scales.
#pragma once

// wgmma for every multiple of 8 rows, rather than only the common sizes.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gemm/sm90/epilogue/forward.cuh"
#include "gemm/sm90/kernel.cuh"

namespace tokenyard::sm90 {

// A Loop has a kTile, its Scales, begin(tile) and multiply<kRows>(pipeline, sums) for each multiple of its
// kUnit.
template <DType kType, WeightLayout kLayout, class Loop,
          template <DType, WeightLayout, class> class Epilogue = SwapAbEpilogue>
struct SwapAbGemm {
  static constexpr TileConfig kTile = Loop::kTile;
  static constexpr int kWeightMaps = kLayout == WeightLayout::kTransposedGated ? 2 : 1;
  static constexpr int kConsumerRegisters = kTile.consumers == 2 ? 224 : 104;
  static constexpr bool kMayZeroPadding =
      kLayout == WeightLayout::kPlain || kLayout == WeightLayout::kTransposed;
  using Scales = typename Loop::Scales;

  __device__ static Tile tile(const Tiling& tiling, const TilePlace& place, int member) {
    return tiling.even_tile(place, member);
  }

  __device__ static void load_weights(const GemmArgs& args, const Tile& tile, int step, std::byte* to,
                                      std::uint64_t* barrier) {
    const int k = step * 64;
    const int column = tile.column * kTile.columns(kLayout == WeightLayout::kGated);
    const std::uint64_t policy = weight_policy(args, tile);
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

  __device__ static void permute_rows(const GemmArgs& args, const Pipeline& pipeline, int first, int rows) {
    Loop::permute_rows(args, pipeline, first, rows);
  }

  class Consumer {
   public:
    __device__ Consumer(const GemmArgs& args, int index) : loop_(args, index), epilogue_(args, index) {}

    __device__ __forceinline__ void multiply(Pipeline& pipeline, const Tile& tile) {
      if constexpr (requires { epilogue_.begin(tile); }) epilogue_.begin(tile);
      loop_.begin(tile);

      multiply_units(pipeline, ceil_div(tile.rows, Loop::kUnit));
    }

    __device__ __forceinline__ void store(const Tile& tile) { epilogue_.store(acc_, tile); }

   private:
    // wgmma's size is part of the instruction, so each size has its own loop. This finds it by bisection.
    template <int kLeast = 1, int kMost = kTile.max_rows / Loop::kUnit>
    __device__ __forceinline__ void multiply_units(Pipeline& pipeline, int units) {
      if constexpr (kLeast == kMost) {
        loop_.template multiply<kLeast * Loop::kUnit>(pipeline, acc_);
      } else if (constexpr int kMiddle = (kLeast + kMost) / 2; units <= kMiddle) {
        multiply_units<kLeast, kMiddle>(pipeline, units);
      } else {
        multiply_units<kMiddle + 1, kMost>(pipeline, units);
      }
    }

    Loop loop_;
    Epilogue<kType, kLayout, Loop> epilogue_;
    float acc_[kTile.max_rows / 2] = {};
  };
};

}  // namespace tokenyard::sm90
