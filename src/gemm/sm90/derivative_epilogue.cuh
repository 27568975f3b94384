// The epilogue that takes a turned tile as the gradient of an activation's result. The sums are turned round
// in shared memory, as if to be stored, and each thread then finishes whole octets from there.
#pragma once

#include "gemm/cuda/derivative.cuh"
#include "gemm/sm90/turned_batches.cuh"

namespace tokenyard::sm90 {

template <DType kType, WeightLayout kLayout, class Loop>
class DerivativeEpilogue : TurnedBatches<kType, kLayout, Loop> {
  using Base = TurnedBatches<kType, kLayout, Loop>;
  using Base::kBatchRows;
  static_assert(Base::kColumns == kDotColumns);
  static constexpr int kUnits = kBatchRows / kRowUnit;  // The warpgroup takes one at a time.

 public:
  __device__ DerivativeEpilogue(const GemmArgs& args, int consumer)
      : Base(consumer), job_(static_cast<const TrainingArgs&>(args).derivative) {}

  __device__ __forceinline__ void store(const typename Base::Sums& sums, const Tile& tile) {
    const int first_column = this->first_column(tile);
    if (first_column >= job_.width) return;
    const int chunk = Base::thread() % 8;
    const int column = first_column + chunk * 8;
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kBatchRows) {
      const auto row = [&](int unit) { return unit * kRowUnit + Base::thread() / 8; };
      const auto width = [&](int unit) { return first + row(unit) < tile.rows ? job_.width : 0; };
      gpu::OctetDerivative<kType, true> octets[kUnits];
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit)
        octets[unit] = {job_, tile.first_row + first + row(unit), column, width(unit)};

      // Every thread passed the last barrier after its reads of the batch before last, which this one
      // replaces.
      std::byte* batch = this->next_batch();
#pragma unroll
      for (int known = 0; known < Base::kMostTileRows; known += kBatchRows) {
        if (known == first) Base::stage_batch(sums, known, 0, batch);
      }
      this->sync();

      gpu::with_kind(job_.activation, [&](Activation::Kind kind) {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          octets[unit].finish(job_, kind,
                              *reinterpret_cast<const uint4*>(batch + Base::swizzled(row(unit), chunk)),
                              tile.first_row + first + row(unit), column, width(unit));
        }
      });
    }
  }

 private:
  const Derivative& job_;
};

}  // namespace tokenyard::sm90
