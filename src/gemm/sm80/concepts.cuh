// The four parts of the portable GEMM. They are those of tma/concepts.cuh, but here no warp is specialised:
// every thread loads, multiplies and stores, so the parts keep no state between tiles.
#pragma once

#include <concepts>
#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "gemm/common/cuda/row_sink.cuh"
#include "gemm/sm80/args.h"

namespace tokenyard::sm80 {

// A warp's 64 × 64. Entry [m][n][2h + e] belongs to row 16m + 8h + lane / 4, and to weight row
// 8n + 2 (lane % 4) + e.
using Acc = float[kWarpSide / 16][kWarpSide / 8][4];

// A stage is loaded 32 lines at a time, by 8 threads to a line, and each thread takes a chunk of 16 bytes.
inline constexpr int kLinesAtOnce = kThreads / 8;
__device__ inline int own_line() { return static_cast<int>(threadIdx.x) / 8; }
__device__ inline int own_chunk() { return static_cast<int>(threadIdx.x) % 8; }

// Starts this thread's copies of a tile's rows: `bytes` from column `k` of each of its lines, and then zeros
// up to 16. `to` is the address in shared memory for its first line.
template <class Source>
concept RowSource = requires(const GemmArgs& args, const Tile& tile, std::uint32_t to, int k, int bytes) {
  Source::load(args, tile, to, k, bytes);
};

// Adds a whole tile to `acc`, which is that of the warp whose first row and weight row are given. It loads
// the weights itself, and has `Source` load the rows.
template <class Loop, class Source>
concept MainLoop = requires(const GemmArgs& args, const Tile& tile, int row, int weight_row, Acc& acc) {
  Loop::template multiply<Source>(args, tile, row, weight_row, acc);
};

// A RowSink that takes a vec8 at a time.
template <class Sink>
concept Vec8Sink = gpu::RowSink<Sink> && std::same_as<typename Sink::Values, gpu::Vec8> &&
                   std::constructible_from<Sink, const GemmArgs&>;

// Applies the bias, the activation and the row weights to a warp's `acc`, and hands the results to a `Sink`.
template <class Epi, class Sink>
concept Epilogue = requires(const GemmArgs& args, const Tile& tile, int row, int weight_row, const Acc& acc) {
  Epi::template finish<Sink>(args, tile, row, weight_row, acc);
};

}  // namespace tokenyard::sm80
