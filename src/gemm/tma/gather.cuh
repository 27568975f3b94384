// The producer warp for rows that lie anywhere in a matrix, and are named by their indices. TMA cannot
// gather on Hopper, so it copies 16 bytes a lane by cp.async, into the lines that TMA would have filled.
#pragma once

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/tma/scheduler.cuh"

namespace tokenyard::tma {

// Rows past a tile's last keep what they had, since nothing stores their results.
template <SchedulerArgs Args, class Loop>
__device__ void run_gather_producer(const Args& args) {
  constexpr TileConfig kTile = Loop::kTile;
  constexpr int kHeld = ceil_div(kTile.max_rows, gpu::kWarp);
  const auto& source = args.gather;
  const int lane = gpu::lane_index();
  Pipeline<Args> pipeline(args);
  TileReceiver<Args> tiles(args);
  gpu::await_previous_kernel();
  for (Tile tile{}; tiles.take(tile);) {
    // Each lane holds where one row in 32 starts, and a quarter warp copies a line.
    unsigned starts[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      starts[i] =
          source.indices[tile.first_row + min(i * gpu::kWarp + lane, tile.rows - 1)] * source.row_step;
    for (int step = 0; step < args.k_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
#pragma unroll 1
      for (int line = 0; line < kTile.row_lines; ++line) {
        const int offset = (step * kTile.row_lines + line) * kLineBytes + lane % 8 * 16;
        const bool inside = offset < source.row_bytes;
        const std::byte* from = source.first + (inside ? offset : 0);
        const std::uint32_t lines =
            pipeline.operands() + kTile.weight_bytes() + line * args.tiling.max_rows * kLineBytes;
        const std::uint32_t to[2] = {lines + gpu::swizzled(lane / 8, lane % 8),
                                     lines + gpu::swizzled(4 + lane / 8, lane % 8)};
#pragma unroll
        for (int top = 0; top < kTile.max_rows; top += kRowUnit) {
          if (top >= tile.rows) break;
          // All the shuffles first, since the copies keep their order.
          unsigned rows[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            rows[i] =
                __shfl_sync(gpu::kAllLanes, starts[top / gpu::kWarp], top % gpu::kWarp + 4 * i + lane / 8);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            gpu::copy_or_clear_async(to[i % 2] + (top + i / 2 * 8) * kLineBytes,
                                     from + std::uint64_t{rows[i]} * 16, inside);
          }
        }
      }
      pipeline.arrive_after_copies(true);
      tiles.at_step(step);
    }
  }
  gpu::commit_copies();
  gpu::await_copies<0>();
}

}  // namespace tokenyard::tma
