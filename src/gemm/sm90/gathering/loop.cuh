// The MainLoop for many gathered rows of 16 bits. Rows that come by cp.async cannot be multicast, and cost
// more than those that come by TMA. So this tile is a tall one turned on its side, and a cluster's blocks
// share their weights and not their rows.
#pragma once

#include "gemm/sm90/mainloop/swap_ab.cuh"

namespace tokenyard::sm90 {

template <DType kType, WeightLayout kWeightLayout>
class LoopGathering {
 public:
  static constexpr TileConfig kTile = kGathering;
  static constexpr int kWeightMaps = 1;
  static constexpr int kConsumerRegisters = kWeightLayout == WeightLayout::kGated ? 232 : 184;
  static constexpr bool kCanBePrimary = false;
  using Scales = void;

  // A consumer has 128 neighbouring weight rows. To an epilogue, each half of them is a swap_ab tile's.
  struct Half {
    static constexpr WeightLayout kLayout = kWeightLayout;
    static constexpr DType kIn = kType;
    static constexpr TileConfig kTile = kGathering;
    using Acc = float[kTile.max_rows / 2];
  };
  using Acc = typename Half::Acc[2];

  // `tiling` cuts a cluster's rows, of which each block takes half. If there are too few for that, both
  // blocks take them all, and store the same results.
  __device__ static Tile tile(const Tiling& tiling, const TilePlace& place, int block) {
    Tile tile = Tiling{tiling.max_rows, tiling.columns}.even_tile(place);
    const int first = round_up(ceil_div(tile.rows, 2), kRowStep);
    if (first >= tile.rows) return tile;
    tile.first_row += block * first;
    tile.rows = block == 0 ? first : tile.rows - first;
    return tile;
  }

  // Each block loads half of the weights, into both.
  __device__ static void load_weights(const GemmArgs& args, const Tile& tile, int step, std::byte* to,
                                      std::uint64_t* barrier) {
    constexpr int kOwn = kTile.weights / 2;
    const int own = tma::block_in_cluster(args) * kOwn;
    const int first = tile.column * kTile.weights + own;
    if constexpr (kWeightLayout == WeightLayout::kGated) {
      cute::SM90_TMA_LOAD_MULTICAST_5D::copy(args.weights, barrier, tma::kBothBlocks, tma::kEvictNormal,
                                             to + own * kLineBytes, step * kTile.k, 0, 0, first / 16,
                                             tile.group);
    } else {
#pragma unroll
      for (int box = 0; box < kOwn; box += kWgmmaM)
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(args.weights, barrier, tma::kBothBlocks, tma::kEvictNormal,
                                               to + (own + box) * kLineBytes, first + box, step * kTile.k,
                                               tile.group);
    }
  }

  __device__ LoopGathering(const GemmArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  struct Nothing {
    __device__ void operator()(int /*step*/) const {}
  };

  // during(step) runs while that step's wgmmas do.
  template <class During = Nothing>
  __device__ __forceinline__ void multiply(Pipeline& pipeline, const Tile& tile, Acc& acc,
                                           During during = {}) const {
    multiply_sized(pipeline, ceil_div(tile.rows, kRowStep), acc, during);
  }

 private:
  static constexpr int kRowStep = 8;

  template <int kMin = 1, int kMax = kTile.max_rows / kRowStep, class During>
  __device__ __forceinline__ void multiply_sized(Pipeline& pipeline, int size, Acc& acc,
                                                 During during) const {
    if constexpr (kMin == kMax) {
      multiply_rows<kMin * kRowStep>(pipeline, acc, during);
    } else if (constexpr int kMid = (kMin + kMax) / 2; size <= kMid) {
      multiply_sized<kMin, kMid>(pipeline, size, acc, during);
    } else {
      multiply_sized<kMid + 1, kMax>(pipeline, size, acc, during);
    }
  }

  template <int kRows, class During>
  __device__ __forceinline__ void multiply_rows(Pipeline& pipeline, Acc& acc, During during) const {
    constexpr bool kTransposed = kWeightLayout == WeightLayout::kTransposed;
    constexpr int kWeightsStep = kTransposed ? kLineBytes : kDescriptorStep;
    constexpr int kHalfStep = kWgmmaM * kLineBytes / 16;
    using Mma = Wgmma<Element<kType>, kRows, kTransposed ? gmma::Major::MN : gmma::Major::K>;
    int previous = 0;
    int step = 0;
#pragma unroll
    for (auto& half : acc) Mma::pin(half);
#pragma unroll 1
    do {
      pipeline.await_full();
      const std::uint64_t weights = descriptor(pipeline.operands() + consumer_ * 2 * kWgmmaM * kLineBytes);
      const std::uint64_t rows = descriptor(pipeline.operands() + kTile.weight_bytes());
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kLineBytes / 32; ++k) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          Mma::from_shared(acc[half], weights + half * kHalfStep + k * kWeightsStep,
                           rows + k * kDescriptorStep, step == 0 && k == 0);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) pipeline.release(previous);
      during(step);
      previous = pipeline.stage();
      pipeline.advance();
    } while (++step < args_.k_steps);
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& half : acc) Mma::pin(half);
    pipeline.release(previous);
  }

  const GemmArgs& args_;
  int consumer_;
};

}  // namespace tokenyard::sm90
