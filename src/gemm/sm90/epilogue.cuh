// A consumer's epilogue: bias, activation and row weights in registers, then out through shared memory.
//
// The sums are transposed, with weight rows down and a group's rows across, and stmatrix turns them round.
// Whole units of 16 rows leave by TMA. The rest go element by element, so rows in no group stay untouched.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/activate.h"
#include "gemm/sm90/multiply.cuh"

namespace tokenyard::sm90 {

template <DType kType, WeightLayout kLayout>
class StoreRows {
 public:
  __device__ StoreRows(const GemmArgs& args, int consumer)
      : args_(args.epilogue), out_map_(args.out), consumer_(consumer) {}

  __device__ __forceinline__ void store(Sums& sums, const Tile& tile) {
    const int column = tile.column * tile_columns(kLayout) + consumer_ * kColumns;
    if (column >= args_.n) return;
    if (args_.bias[0]) add_bias(sums, tile, column);
    if (kGated || args_.activated) apply_activation(sums, tile);
    if (!kGated && args_.row_weights) scale_rows(sums, tile);
#pragma unroll
    for (int first = 0; first < kMostTileRows; first += kBatchRows) {
      if (first < tile.rows) store_batch(sums, tile, first, column);
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish() const {
    if (thread() == 0) cute::tma_store_wait<0>();
  }

 private:
  static constexpr bool kGated = kLayout == WeightLayout::kGated;
  static constexpr int kColumns = tile_columns(kLayout) / kConsumers;
  static constexpr int kRowBytes = kColumns * 2;
  static constexpr int kBatchRows = 64;
  static constexpr int kBatches = kStagingBytes / (kBatchRows * kRowBytes);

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
      for (int i = 0; i < kSumsPerUnit; ++i) body(first / 2 + i / 2 * 4 + i % 2);
    }
  }

  __device__ __forceinline__ void add_bias(Sums& sums, const Tile& tile, int column) const {
    float bias[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = column + (kGated ? warp() * 8 : warp() * 16 + half * 8) + gpu::lane_index() / 4;
      bias[half] = own < args_.n ? args_.bias[kGated ? half : 0].real(tile.group, own) : 0.0F;
    }
    for_each_pair(tile, [&](int i) {
      sums[i] += bias[0];
      sums[i + 2] += bias[1];
    });
  }

  // A gated result replaces the sum with h = 0.
  __device__ __forceinline__ void apply_activation(Sums& sums, const Tile& tile) const {
    const Activation& activation = args_.activation;
    with_kind<kGated>(activation.kind, [&](auto kind) {
      constexpr Activation::Kind kKind = decltype(kind)::value;
      for_each_pair(tile, [&](int i) {
        const bool swap = kGated && args_.up_first;
        sums[i] = activate<kKind>(activation, swap ? sums[i + 2] : sums[i], swap ? sums[i] : sums[i + 2]);
        if constexpr (!kGated) sums[i + 2] = activate<kKind>(activation, sums[i + 2], 0.0F);
      });
    });
  }

  __device__ __forceinline__ void scale_rows(Sums& sums, const Tile& tile) const {
    for_each_pair(tile, [&](int i) {
      const int row = min(i / 4 * 8 + gpu::lane_index() % 4 * 2 + i % 2, tile.rows - 1);
      const float weight = args_.row_weights.row(tile.first_row + row).template at<float>(0);
      sums[i] *= weight;
      sums[i + 2] *= weight;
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
    std::byte* batch = storage().staging[consumer_] + batches_++ % kBatches * kBatchRows * kRowBytes;
    if (thread() == 0) cute::tma_store_wait<kBatches - 1>();
    sync();
#pragma unroll
    for (int row = 0; row < kBatchRows; row += kRowUnit)
      stage_unit(sums, (first + row) / 2, batch + row * kRowBytes);
    cute::tma_store_fence();
    sync();

    const int rows = min(kBatchRows, tile.rows - first);
    const int whole = args_.out_by_tma ? rows / kRowUnit * kRowUnit : 0;
    if (thread() == 0) {
#pragma unroll 1
      for (int row = 0; row < whole; row += kRowUnit) {
        cute::SM90_TMA_STORE_2D::copy(&out_map_, batch + row * kRowBytes, column,
                                      tile.first_row + first + row);
      }
      cute::tma_store_arrive();
    }
    const int own = thread() % kColumns;
    if (column + own < args_.n) {
#pragma unroll 1
      for (int row = whole + thread() / kColumns; row < rows; row += kWarpgroup / kColumns) {
        const auto* chunk = reinterpret_cast<const std::uint16_t*>(batch + swizzled(row, own / 8));
        args_.out.row(tile.first_row + first + row).template at<std::uint16_t>(column + own) = chunk[own % 8];
      }
    }
    __syncwarp();
  }

  const EpilogueArgs& args_;
  const CUtensorMap& out_map_;
  int consumer_;
  unsigned batches_ = 0;
};

}  // namespace tokenyard::sm90
