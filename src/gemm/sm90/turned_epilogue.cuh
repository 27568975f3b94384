// A consumer's epilogue for a turned tile: bias, activation and row weights in registers, then out through
// shared memory.
//
// The sums have weight rows down and a group's rows across, and stmatrix turns them round. Whole units of 16
// rows leave by TMA. The rest go by plain stores, so rows in no group stay untouched.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/activate.h"
#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

template <DType kType, WeightLayout kLayout, class Loop>
class TurnedEpilogue {
  static constexpr int kMostTileRows = Loop::kShape.most_rows;
  using Sums = float[kMostTileRows / 2];

 public:
  __device__ TurnedEpilogue(const GemmArgs& args, int consumer)
      : all_(args), args_(args.epilogue), consumer_(consumer) {}

  __device__ __forceinline__ void store(Sums& sums, const Tile& tile) {
    const int column = tile.column * Loop::kShape.columns(kGated) + consumer_ * kColumns;
    if (column >= args_.n) return;
    if constexpr (Loop::kShape.scaled) apply_outer_scale(sums, tile, column);
    if (args_.bias[0]) add_bias(sums, tile, column);
    if (kGated || args_.activated) apply_activation(sums, tile);
    if (args_.weighs_results()) weigh_rows(sums, tile);
#pragma unroll
    for (int first = 0; first < kMostTileRows; first += kBatchRows) {
      if (first >= tile.rows) break;
      store_batch(sums, tile, first, column);
    }
  }

 private:
  static constexpr bool kGated = kLayout == WeightLayout::kGated;
  static constexpr int kColumns = kGated ? kFixedRows / 2 : kFixedRows;
  static constexpr int kRowBytes = kColumns * 2;
  static constexpr int kBatchRows = Loop::kShape.batch_rows();
  static constexpr int kBatches =
      Loop::kShape.staging_bytes / Loop::kShape.consumers / (kBatchRows * kRowBytes);

  __device__ static int thread() { return static_cast<int>(threadIdx.x) % kWarpgroup; }
  __device__ static int warp() { return thread() / gpu::kWarp; }
  __device__ void sync() const { gpu::sync_threads(1 + consumer_, kWarpgroup); }

  // Where 8 columns of a row lie in a batch, under TMA's swizzle for rows of this width.
  __device__ static int swizzled(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kGated ? row / 2 % 4 : row % 8)) * 16;
  }

  // Calls body(i) for the tile's sums with h = 0. Sum i + 2 is the same row's with h = 1.
  template <class Body>
  __device__ __forceinline__ static void for_each_pair(const Tile& tile, Body body) {
#pragma unroll
    for (int first = 0; first < kMostTileRows; first += 2 * kRowUnit) {
      if (first >= tile.rows) break;
#pragma unroll
      for (int i = 0; i < kRowUnit / 2; ++i) body(first / 2 + i / 2 * 4 + i % 2);
    }
  }

  // The output column of this thread's sums with that h. Columns past the last repeat it.
  __device__ int own_column(int first, int h) const {
    return min(first + (kGated ? warp() * 8 : warp() * 16 + h * 8) + gpu::lane_index() / 4, args_.n - 1);
  }

  __device__ float weight_of_sum(const Tile& tile, int i) const {
    return args_.weight_of(tile.first_row +
                           min(i / 4 * 8 + gpu::lane_index() % 4 * 2 + i % 2, tile.rows - 1));
  }

  __device__ __forceinline__ void apply_outer_scale(Sums& sums, const Tile& tile, int column) const {
    float scales[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      scales[h] = all_.views[kGated ? h : 0].outer(tile.group, own_column(column, h)) * Loop::kResultScale;
    for_each_pair(tile, [&](int i) {
      sums[i] *= scales[0];
      sums[i + 2] *= scales[1];
    });
  }

  __device__ __forceinline__ void add_bias(Sums& sums, const Tile& tile, int column) const {
    float bias[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) bias[h] = args_.bias[kGated ? h : 0].real(tile.group, own_column(column, h));
    const bool weighted = !kGated && args_.weighs_bias();
    for_each_pair(tile, [&](int i) {
      const float weight = weighted ? weight_of_sum(tile, i) : 1.0F;
      sums[i] = fmaf(weight, bias[0], sums[i]);
      sums[i + 2] = fmaf(weight, bias[1], sums[i + 2]);
    });
  }

  // A gated result replaces the sum with h = 0.
  __device__ __forceinline__ void apply_activation(Sums& sums, const Tile& tile) const {
    const bool swap = kGated && all_.up_first;
    with_activation<kGated>(args_.activation, [&](auto activate) {
      for_each_pair(tile, [&](int i) {
        sums[i] = activate(swap ? sums[i + 2] : sums[i], swap ? sums[i] : sums[i + 2]);
        if constexpr (!kGated) sums[i + 2] = activate(sums[i + 2], 0.0F);
      });
    });
  }

  __device__ __forceinline__ void weigh_rows(Sums& sums, const Tile& tile) const {
    for_each_pair(tile, [&](int i) {
      const float weight = weight_of_sum(tile, i);
      sums[i] *= weight;
      if constexpr (!kGated) sums[i + 2] *= weight;
    });
  }

  __device__ __forceinline__ static void stage_unit(const Sums& sums, int i, std::byte* unit) {
    const int lane = gpu::lane_index();
    const auto pair = [&](int offset) { return gpu::pack<kType>(sums[i + offset], sums[i + offset + 1]); };
    if constexpr (kGated) {
      auto& to = *reinterpret_cast<cute::uint128_t*>(unit + swizzled(lane % 16, warp()));
      cute::SM90_U16x4_STSM_T::copy(pair(0), pair(4), to);
    } else {
      auto& to = *reinterpret_cast<cute::uint128_t*>(
          unit + swizzled(lane / 16 * 8 + lane % 8, warp() * 2 + lane / 8 % 2));
      cute::SM90_U16x8_STSM_T::copy(pair(0), pair(2), pair(4), pair(6), to);
    }
  }

  __device__ __forceinline__ void store_batch(const Sums& sums, const Tile& tile, int first, int column) {
    std::byte* batch =
        storage().buffers + (consumer_ * kBatches + batches_++ % kBatches) * kBatchRows * kRowBytes;
    if (thread() == 0) cute::tma_store_wait<kBatches - 1>();
    sync();
#pragma unroll
    for (int row = 0; row < kBatchRows && first + row < kMostTileRows; row += kRowUnit)
      stage_unit(sums, (first + row) / 2, batch + row * kRowBytes);
    cute::tma_store_fence();
    sync();

    const int rows = min(kBatchRows, tile.rows - first);
    const int whole = rows / kRowUnit * kRowUnit;
    if (thread() == 0) {
      const bool full = whole == kBatchRows;
#pragma unroll 1
      for (int row = 0; row < whole; row += full ? kBatchRows : kRowUnit)
        cute::SM90_TMA_STORE_2D::copy(&all_.out[full ? 1 : 0], batch + row * kRowBytes, column,
                                      tile.first_row + first + row);
      cute::tma_store_arrive();
    }
    const int chunk = thread() % (kColumns / 8);
    const int row = whole + thread() / (kColumns / 8);
    if (row < rows && column + chunk * 8 < args_.n) {
      *reinterpret_cast<uint4*>(args_.out.row(tile.first_row + first + row).data + (column + chunk * 8) * 2) =
          *reinterpret_cast<const uint4*>(batch + swizzled(row, chunk));
    }
    __syncwarp();
  }

  const GemmArgs& all_;
  const gpu::EpilogueArgs& args_;
  int consumer_;
  unsigned batches_ = 0;
};

}  // namespace tokenyard::sm90
