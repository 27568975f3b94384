// The main loop for operands that go from shared memory straight to the tensor cores: 16-bit ones, and FP8
// with a scale for each row, which the epilogue applies. FP8 is stored as kUInt8.
#pragma once

#include "gemm/sm90/mainloop/swap_ab.cuh"

namespace tokenyard::sm90 {

template <DType kType, WeightLayout kLayout>
class KLoopDirect {
 public:
  static constexpr DType kIn = kType;
  static constexpr float kResultScale = 1.0F;
  static constexpr TileConfig kTile = kType == DType::kUInt8 ? kFp8Row : k16Bit;
  static constexpr int kWeightSize = kType == DType::kUInt8 ? 1 : 2;
  static constexpr int kRowStep = kRowUnit;

  using Scales = void;

  __device__ KLoopDirect(const GemmArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  __device__ void begin(const Tile& /*tile*/) const {}

  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply(Pipeline& pipeline, Acc& acc) const {
    constexpr bool kTransposed =
        kLayout == WeightLayout::kTransposed || kLayout == WeightLayout::kTransposedGated;
    constexpr int kWeightsStep = kTransposed ? kLineBytes : kDescriptorStep;
    using Mma = Wgmma<Element<kType>, kRows, kTransposed ? gmma::Major::MN : gmma::Major::K>;
    int previous = 0;
    int step = 0;
    Mma::pin(acc);
#pragma unroll 1
    do {
      pipeline.await_full();
      const std::uint64_t weights = descriptor(pipeline.operands() + consumer_ * kWgmmaM * kLineBytes);
      const std::uint64_t rows = descriptor(pipeline.operands() + kTile.weight_bytes());
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kLineBytes / 32; ++k)
        Mma::from_shared(acc, weights + k * kWeightsStep, rows + k * kDescriptorStep, step == 0 && k == 0);
      cute::warpgroup_commit_batch();
      // This stage's wgmmas are queued before the last one's finish, so the tensor cores never run dry.
      cute::warpgroup_wait<1>();
      if (step > 0) pipeline.release(previous);
      previous = pipeline.stage();
      pipeline.advance();
    } while (++step < args_.k_steps);
    cute::warpgroup_wait<0>();
    Mma::pin(acc);
    pipeline.release(previous);
  }

 private:
  const GemmArgs& args_;
  int consumer_;
};

template <DType kIn, WeightLayout kLayout>
using LoopDirect = SwapAbLoop<kLayout, KLoopDirect<kIn, kLayout>>;

}  // namespace tokenyard::sm90
