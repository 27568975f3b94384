// The first GEMM stores three results: gate, up and their activation. A consumer's buffer takes one, and the
// tensor cores would stand idle while it waited for the buffer to drain. So the other two wait in its
// registers, and leave during the next tile's main loop.
#pragma once

#include "gemm/sm90/gathering/producers.cuh"
// After that, which configures CuTe.
#include "gemm/sm90/epilogue/forward.cuh"

namespace tokenyard::sm90 {

// A thread's part of one result: for each half of its weights, a pair of each 8 rows.
using ResultPairs = std::uint32_t[2][kGathering.max_rows / 8];

// What SavingEpilogue takes as the sink of one half.
template <DType kType, class Half>
struct PackingSink {
  static constexpr DType kOut = kType;
  static constexpr int kColumns = kWgmmaM / 2;
  struct Place {
    const Tile& tile;
    int column;
  };

  ResultPairs (&results)[3];
  int half;
  int column;

  __device__ static int warp() { return static_cast<int>(threadIdx.x) % kWarpgroup / gpu::kWarp; }
  __device__ int first_column(const Tile& /*tile*/) const { return column; }

  template <class... Destination>
  __device__ __forceinline__ void store_to(const typename Half::Acc& acc, int h,
                                           const Destination&... /*to*/) {
    pack(acc, h, h);
  }
  __device__ __forceinline__ void store(const typename Half::Acc& acc, const Place& /*place*/) {
    pack(acc, 0, 2);
  }

 private:
  __device__ __forceinline__ void pack(const typename Half::Acc& acc, int h, int result) {
#pragma unroll
    for (int i = 0; i < kGathering.max_rows / 8; ++i)
      results[result][half][i] = gpu::pack<kType>(acc[4 * i + 2 * h], acc[4 * i + 2 * h + 1]);
  }
};

// Whole units of 16 rows leave by TMA, and the rest by plain stores, as in SwapAbSink.
__device__ __forceinline__ void store_result(const ResultPairs& pairs, int consumer, RowSpan rows, int column,
                                             int width, const Matrix& out, const CUtensorMap* maps) {
  constexpr int kSubtileRows = kGathering.subtile_rows();
  const int lane = gpu::lane_index();
  const int thread = static_cast<int>(threadIdx.x) % kWarpgroup;
  std::byte* lines = storage().buffers + consumer * kGathering.max_rows * kLineBytes;
  std::byte* own = lines + gpu::swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 4 + thread / gpu::kWarp);
  if (thread == 0) cute::tma_store_wait<0>();
  gpu::sync_threads(1 + consumer, kWarpgroup);
#pragma unroll
  for (int i = 0; i < kGathering.max_rows / 8; i += 2)
    cute::SM90_U16x8_STSM_T::copy(pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1],
                                  *reinterpret_cast<cute::uint128_t*>(own + i * 8 * kLineBytes));
  cute::tma_store_fence();
  gpu::sync_threads(1 + consumer, kWarpgroup);
  const int whole = rows.count / kRowUnit * kRowUnit;
  if (thread == 0) {
#pragma unroll 1
    for (int row = 0; row < whole;) {
      const bool full = row + kSubtileRows <= whole;
      cute::SM90_TMA_STORE_2D::copy(&maps[full ? 1 : 0], lines + row * kLineBytes, column, rows.start + row);
      row += full ? kSubtileRows : kRowUnit;
    }
    cute::tma_store_arrive();
  }
  const int row = whole + thread / 8, chunk = thread % 8;
  if (row < rows.count && column + chunk * 8 < width) {
    *reinterpret_cast<uint4*>(out.row(rows.start + row).data + (column + chunk * 8) * 2) =
        *reinterpret_cast<const uint4*>(lines + gpu::swizzled(row, chunk));
  }
  __syncwarp();
}

template <DType kType, class Loop>
__device__ __forceinline__ void multiply_and_save(const TrainingArgs& args, int consumer) {
  using Sink = PackingSink<kType, typename Loop::Half>;
  gpu::await_previous_kernel();
  if (args.starts_next_kernel) gpu::let_next_kernel_start();
  Pipeline pipeline(args);
  const Loop loop(args, consumer);
  SavingEpilogue<typename Loop::Half, Sink> epilogue(args, consumer);
  typename Loop::Acc acc = {};
  ResultPairs results[3] = {};
  RowSpan rows{};
  int column = 0;
  int held = 0;  // How many halves of the preactivation are still at the front of `results`.
  const auto store_held = [&] {
    store_result(results[0], consumer, rows, column, args.epilogue.n, args.saved[2 - held],
                 args.saved_maps[2 - held]);
#pragma unroll
    for (int i = 0; i < kGathering.max_rows / 4; ++i) results[0][i % 2][i / 2] = results[1][i % 2][i / 2];
    --held;
  };
  for (;;) {
    pipeline.await_full();
    const Tile tile = tma::uniform(pipeline.tile());
    if (tile.rows != 0) {
      loop.multiply(pipeline, tile, acc, [&](int step) {
        if (held > 0 && step % 4 == 3) store_held();
      });
    }
#pragma unroll 1
    for (int left = held; left > 0; --left) store_held();
    if (tile.rows == 0) break;
    rows = {tile.first_row, tile.rows};
    column = tile.column * Loop::kTile.columns(true) + consumer * kWgmmaM;
    epilogue.begin(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // So that no result of the last tile stays alive where this half has no columns.
#pragma unroll
      for (int i = 0; i < 3 * kGathering.max_rows / 8; ++i) results[i % 3][half][i / 3] = 0;
      Sink sink{results, half, column + half * Sink::kColumns};
      epilogue.finish(acc[half], tile, sink);
    }
    store_result(results[2], consumer, rows, column, args.epilogue.n, args.epilogue.out, args.out);
    held = 2;
  }
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
}

template <DType kType>
__global__ void __launch_bounds__(kGathering.threads(), 1)
    gathering_saving(const __grid_constant__ TrainingArgs args) {
  using Loop = LoopGathering<kType, WeightLayout::kGated>;
  const int warp = gpu::warp_index();
  Producers<Loop> producers(args, warp);
  if (warp < kWarpgroup / gpu::kWarp) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    producers.run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Loop::kConsumerRegisters>();
    multiply_and_save<kType, Loop>(args, warp * gpu::kWarp / kWarpgroup - 1);
  }
}

}  // namespace tokenyard::sm90
