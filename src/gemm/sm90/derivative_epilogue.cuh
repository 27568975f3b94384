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
  using Octet = gpu::OctetDerivative<kType, true>;

 public:
  __device__ DerivativeEpilogue(const GemmArgs& args, int consumer)
      : Base(consumer), job_(static_cast<const TrainingArgs&>(args).derivative) {}

  // The first product then comes into L2 while the tile is multiplied.
  __device__ void begin(const Tile& tile) const {
    const int column = this->first_column(tile);
    if (column >= job_.width) return;
    for (int row = Base::thread(); row < tile.rows; row += kWarpgroup) {
      prefetch(job_.gate, tile.first_row + row, column);
      if (job_.up) prefetch(job_.up, tile.first_row + row, column);
    }
  }

  __device__ __forceinline__ void store(const typename Base::Sums& sums, const Tile& tile) {
    const int first_column = this->first_column(tile);
    if (first_column >= job_.width) return;
    const int chunk = Base::thread() % 8;
    const int column = first_column + chunk * 8;
    const int own_row = Base::thread() / 8;  // Of a unit.
    const auto width = [&](int unit) { return unit + own_row < tile.rows ? job_.width : 0; };
    Octet next(job_, tile.first_row + own_row, column, width(0));
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kBatchRows) {
      // Every thread passed the last barrier after its reads of the batch before last, which this one
      // replaces.
      std::byte* batch = this->next_batch();
      Base::stage_batch_at(sums, first, batch);
      this->sync();
      gpu::with_slopes(job_.activation, [&](auto slopes_at) {
#pragma unroll 1
        for (int unit = first; unit < min(first + kBatchRows, tile.rows); unit += kRowUnit) {
          const int row = tile.first_row + unit + own_row;
          const Octet octet = next;
          next = {job_, row + kRowUnit, column, width(unit + kRowUnit)};
          octet.finish(job_, slopes_at,
                       *reinterpret_cast<const uint4*>(batch + Base::swizzled(unit - first + own_row, chunk)),
                       row, column, width(unit));
        }
      });
    }
  }

 private:
  __device__ static void prefetch(const Matrix& matrix, int row, int column) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(&gpu::octet_at(matrix, row, column)));
  }

  const Derivative& job_;
};

}  // namespace tokenyard::sm90
