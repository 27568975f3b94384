// How the scales of quantised weights lie in shared memory. It needs no CUDA, since select_kernel() reads it
// too.
//
// Every few stages, each weight row's next 16 bytes of scales are loaded: a chunk. In a checkpoint, a row of
// scales may start on any byte, and then the two aligned runs of 16 bytes that cover a chunk are loaded. A
// chunk's zero points are half as many bytes, and always come in two runs.
#pragma once

#include "gemm/common/alignment.h"
#include "gemm/common/problem.h"
#include "gemm/tma/tile_config.h"

namespace tokenyard::sm90 {

inline constexpr int kScaleChunkBytes = 16;
inline constexpr int kZeroPointChunkBytes = 8;

// Main loops unpack this many neighbouring weights at a time: a span.
inline constexpr int kSpan = 32;

struct ScaleChunks {
  int stages = 1;       // That one chunk serves. A power of two.
  int scale_size = 0;   // In bytes. 0 if the epilogue applies the scales, and there are no chunks.
  int span_shift = 0;   // From a span's index to that of its scale.
  int count = 0;        // The scales of a whole weight row.
  int row_bytes = 0;    // From one weight row's chunk to the next.
  int zero_points = 0;  // Where they start in a slot, if there are any.
  int slot_bytes = 0;   // A slot holds one chunk of each of a tile's weight rows.

  ScaleChunks() = default;
  ScaleChunks(const GemmProblem& problem, const tma::TileConfig& config) {
    const Weights& w = problem.w;
    if (w.format == Format::kFp8Row) return;
    scale_size = size_of(w.scales.dtype);
    stages = kScaleChunkBytes / scale_size * block_width(w.format) / config.k;
    span_shift = lowest_bit(ceil_div(block_width(w.format), kSpan));
    count = static_cast<int>(w.scales.shape[2]);
    const bool aligned = is_aligned_along(w.scales, 2) && is_aligned_along(problem.up_or_w().scales, 2);
    row_bytes = (aligned ? 1 : 2) * kScaleChunkBytes;
    slot_bytes = config.weights * row_bytes;
    if (w.zero_points.ndim == 0) return;
    zero_points = slot_bytes;
    slot_bytes += config.weights * 2 * kZeroPointChunkBytes;
  }
};

}  // namespace tokenyard::sm90
