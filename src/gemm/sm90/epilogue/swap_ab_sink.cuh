// The RowSink of a swap_ab tile. Results leave through shared memory, a subtile of a few dozen rows at a
// time.
//
// The accumulators have weight rows down and a group's rows across, and stmatrix transposes them. Whole units
// of 16 rows leave by TMA. The rest go by plain stores, so rows in no group stay untouched.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// `kType` is that of the output, whatever the type in which `Loop` multiplies.
template <DType kType, class Loop>
class SwapAbSink {
 public:
  using Acc = typename Loop::Acc;
  using Values = Acc;
  struct Place {
    const Tile& tile;
    int column;  // first_column(tile)
  };

  static constexpr DType kOut = kType;
  static constexpr bool kCanZeroPadding =
      Loop::kLayout == WeightLayout::kPlain || Loop::kLayout == WeightLayout::kTransposed;

  __device__ SwapAbSink(const GemmArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  // A gated tile's results are its accumulators with h = 0.
  __device__ __forceinline__ void store(const Acc& acc, const Place& place) {
    store_to(acc, 0, place.tile, place.column, args_.epilogue.out, args_.out, args_.epilogue.n);
  }

  // The rest is for epilogues that finish their work after the transposition.

  // Where a row of the result goes.
  __device__ Row row(int index) const { return args_.epilogue.out.row(index); }

  static constexpr int kMaxTileRows = Loop::kTile.max_rows;
  static constexpr bool kGated = Loop::kLayout == WeightLayout::kGated;
  static constexpr int kColumns = kGated ? kWgmmaM / 2 : kWgmmaM;
  static constexpr int kRowBytes = kColumns * 2;
  static constexpr int kSubtileRows = Loop::kTile.subtile_rows();
  static constexpr int kSubtiles =
      Loop::kTile.staging_bytes / Loop::kTile.consumers / (kSubtileRows * kRowBytes);

  __device__ static int thread() { return static_cast<int>(threadIdx.x) % kWarpgroup; }
  __device__ static int warp() { return thread() / gpu::kWarp; }
  __device__ void sync() const { gpu::sync_threads(1 + consumer_, kWarpgroup); }

  // Where 8 columns of a row lie in a subtile, under TMA's swizzle for rows of this width.
  __device__ static int swizzled(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kGated ? row / 2 % 4 : row % 8)) * 16;
  }

  __device__ int first_column(const Tile& tile) const {
    return tile.column * Loop::kTile.columns(kGated) + consumer_ * kColumns;
  }

  __device__ std::byte* next_subtile() {
    return storage().buffers + (consumer_ * kSubtiles + subtiles_++ % kSubtiles) * kSubtileRows * kRowBytes;
  }

  // A gated tile has two sets of accumulators, of which this takes those with that h.
  __device__ __forceinline__ static void stage_subtile(const Acc& acc, int first, int h, std::byte* subtile) {
#pragma unroll
    for (int row = 0; row < kSubtileRows && first + row < kMaxTileRows; row += kRowUnit)
      stage_unit(acc, (first + row) / 2 + 2 * h, subtile + row * kRowBytes);
  }

  // The same for the subtile that starts at a row known only at run time.
  __device__ __forceinline__ static void stage_subtile_at(const Acc& acc, int first, std::byte* subtile) {
#pragma unroll
    for (int known = 0; known < kMaxTileRows; known += kSubtileRows) {
      if (known == first) stage_subtile(acc, known, 0, subtile);
    }
  }

  // For results that depend on other consumers' columns. Every consumer calls it, and the block's threads
  // then share out the rows, kVectors threads to each. body(row, in_tile, vec8, read) takes that vec8 of the
  // tile's row, and read(vec8) gives any of the row's. Whole warps call it, so not every row is in the tile.
  template <int kVectors, class Body>
  __device__ __forceinline__ void for_each_vec8(const Acc& acc, const Tile& tile, Body body) {
    constexpr int kThreads = Loop::kTile.consumers * kWarpgroup;
    const int own = consumer_ * kWarpgroup + thread();
    const auto sync_all = [] { gpu::sync_threads(1 + Loop::kTile.consumers, kThreads); };
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kSubtileRows) {
      std::byte* subtile = next_subtile();
      if constexpr (kSubtiles == 1) sync_all();
      stage_subtile_at(acc, first, subtile);
      sync_all();
      const int rows = min(kSubtileRows, tile.rows - first);
#pragma unroll 1
      for (int top = 0; top < rows; top += kThreads / kVectors) {
        const int row = top + own / kVectors;
        body(tile.first_row + first + row, row < rows, own % kVectors, [&](int vec8) {
          const int apart = (vec8 / (kColumns / 8) - consumer_) * kSubtiles * kSubtileRows * kRowBytes;
          return *reinterpret_cast<const uint4*>(subtile + apart +
                                                 swizzled(min(row, rows - 1), vec8 % (kColumns / 8)));
        });
      }
    }
  }

  // Stores the accumulators with that h in another matrix. `out` is `n` wide, and `maps` describe it as
  // GemmArgs::out does.
  __device__ __forceinline__ void store_to(const Acc& acc, int h, const Tile& tile, int column,
                                           const Matrix& out, const CUtensorMap* maps, const int& n) {
#pragma unroll
    for (int first = 0; first < kMaxTileRows; first += kSubtileRows) {
      if (first >= tile.rows) break;
      std::byte* subtile = next_subtile();
      if (thread() == 0) cute::tma_store_wait<kSubtiles - 1>();
      sync();
      stage_subtile(acc, first, h, subtile);
      cute::tma_store_fence();
      sync();
      store_subtile(subtile, tile, first, column, out, maps, n);
    }
  }

 private:
  __device__ __forceinline__ static void stage_unit(const Acc& acc, int i, std::byte* unit) {
    const int lane = gpu::lane_index();
    const auto pair = [&](int offset) { return gpu::pack<kType>(acc[i + offset], acc[i + offset + 1]); };
    if constexpr (kGated) {
      auto& to = *reinterpret_cast<cute::uint128_t*>(unit + swizzled(lane % 16, warp()));
      cute::SM90_U16x4_STSM_T::copy(pair(0), pair(4), to);
    } else {
      auto& to = *reinterpret_cast<cute::uint128_t*>(
          unit + swizzled(lane / 16 * 8 + lane % 8, warp() * 2 + lane / 8 % 2));
      cute::SM90_U16x8_STSM_T::copy(pair(0), pair(2), pair(4), pair(6), to);
    }
  }

  __device__ __forceinline__ static void store_subtile(std::byte* subtile, const Tile& tile, int first,
                                                       int column, const Matrix& out, const CUtensorMap* maps,
                                                       const int& n) {
    const int rows = min(kSubtileRows, tile.rows - first);
    const int whole = rows / kRowUnit * kRowUnit;
    if (thread() == 0) {
      const bool full = whole == kSubtileRows;
#pragma unroll 1
      for (int row = 0; row < whole; row += full ? kSubtileRows : kRowUnit)
        cute::SM90_TMA_STORE_2D::copy(&maps[full ? 1 : 0], subtile + row * kRowBytes, column,
                                      tile.first_row + first + row);
      cute::tma_store_arrive();
    }
    const int chunk = thread() % (kColumns / 8);
    const int row = whole + thread() / (kColumns / 8);
    if (row < rows && column + chunk * 8 < n) {
      *reinterpret_cast<uint4*>(out.row(tile.first_row + first + row).data + (column + chunk * 8) * 2) =
          *reinterpret_cast<const uint4*>(subtile + swizzled(row, chunk));
    }
    __syncwarp();
  }

  const GemmArgs& args_;
  int consumer_;
  unsigned subtiles_ = 0;
};

}  // namespace tokenyard::sm90
