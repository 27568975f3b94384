// The sizes of the kernel in layer/cuda/stream_k/. It needs no CUDA, since select_kernel() reads it too.
#pragma once

#include <algorithm>

#include "formats/scaling.h"

namespace tokenyard::stream_k {

inline constexpr int kMaxSlots = 2048;  // Every block sorts them all.
inline constexpr int kMaxGroups = 4096;
inline constexpr int kMaxWarps = 12;  // With more loads in flight, memory serves the SMs unevenly.

// A batch is up to this many slots of one expert. They are the N of two mma.sync.
inline constexpr int kMaxBatch = 16;

// A warp's tile has two halves of 16 weight rows: gate and up, or neighbouring columns. It takes kLineBytes
// of each row in one step.
inline constexpr int kTileWeights = 32;
inline constexpr int kLineBytes = 128;

// A weight row's scales, or its zero points, pass through a ring of this many bytes.
inline constexpr int kScaleWindowBytes = 32;

TY_HD constexpr int step_width(Format format) {
  if (format == Format::kPlain) return kLineBytes / 2;
  return has_4_bits(format) ? 2 * kLineBytes : kLineBytes;
}

TY_HD constexpr int stage_bytes(Format format) {
  const int windows = format == Format::kPlain ? 0 : is_int4(format) ? 2 : 1;
  return kTileWeights * (kLineBytes + windows * kScaleWindowBytes);
}

// Offsets in a block's shared memory. It starts with a stage for each warp.
struct SharedLayout {
  int row_pitch = 0;  // 64 past a multiple of 128, so that a quarter warp's two rows lie in different banks.
  int rows = 0;
  int partial_sums = 0;  // For each warp, a tile's float32 sums.
  int batches = 0;
  int experts = 0;  // Of each slot, in 16 bits.
  int sorted = 0;   // The slots, by expert.
  int bytes = 0;

  SharedLayout() = default;
  SharedLayout(Format format, int k, int warps, int batch_rows, int slots, int groups)
      : row_pitch(2 * round_up(k, step_width(format)) + 64),
        rows(warps * stage_bytes(format)),
        partial_sums(rows + batch_rows * row_pitch),
        batches(partial_sums + warps * batch_rows * kTileWeights * 4),
        experts(batches + 8 * std::min(slots, groups + slots / batch_rows)),
        sorted(experts + 2 * slots),
        bytes(sorted + 2 * slots) {}
};

inline constexpr int kStaticSharedBytes = 1024;  // Room for that, and for aligning the rest.

inline int warps_for(int shared_bytes) { return shared_bytes >= 160 * 1024 ? kMaxWarps : 8; }

}  // namespace tokenyard::stream_k
