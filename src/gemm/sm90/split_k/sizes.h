// The sizes of the kernel in gemm/sm90/split_k/. It needs no CUDA, since select_kernel() reads it too.
#pragma once

#include <algorithm>

#include "gemm/common/panels.h"

namespace tokenyard::sm90::split_k {

inline constexpr int kMaxSlots = 32;  // One for each lane of a warp.
inline constexpr int kMaxBatch = 8;   // An expert's slots that read its weights together: the N of a wgmma.
inline constexpr int kConsumers = 3;  // Warpgroups.
inline constexpr int kMaxStages = 4 * kConsumers;
inline constexpr int kThreads = 128 * kConsumers + 32 + kPanelRows;  // Those, the producer and the epilogue.

// An SM holds a block of each of two GEMMs, so that the second loads its weights while the first ends. The
// second takes more than half, or two of its blocks would crowd into each SM that comes free early. A block
// whose rows leave too little of that for weights in flight takes the whole SM.
inline constexpr int kPrimarySharedBytes = 108 * 1024;
inline constexpr int kOtherSharedBytes = 116 * 1024;
inline constexpr int kWholeSharedBytes = 226 * 1024;
inline constexpr int kLeastRingBytes = 48 * 1024;

// A stage has 64 weight rows: 4 units of a panel, or else two lines of 128 bytes, which memory delivers
// together.
inline constexpr int kStageUnits = 4;
inline constexpr int kStageLines = 2;

inline int stage_width(const Values& w) {
  return is_repacked(w) ? kStageUnits * kUnitWidth : kStageLines * 128;
}

inline bool multiplies_in_fp8(const Values& w) { return w.repacking != Repacking::kFor16BitRows; }

// Offsets in a block's shared memory. It starts with the stages.
struct SharedLayout {
  int stage_bytes = 0;
  int stages = 0;  // A multiple of kConsumers, so that each stage has one reader. It may be 0.
  int padded_k = 0;
  int rows = 0;
  int row_scales = 0;
  int sums = 0;  // For two tiles, each with two halves.
  int bytes = 0;

  SharedLayout() = default;
  SharedLayout(const Weights& w, int batch_rows, bool primary)
      : stage_bytes(is_repacked(w) ? unit_layout(w).start(kStageUnits) : kStageLines * kPanelRows * 128),
        padded_k(round_up(w.k(), stage_width(w))) {
    const int row_bytes = batch_rows * padded_k * (multiplies_in_fp8(w) ? 1 : 2);
    const int scale_bytes = round_up(batch_rows * ceil_div(padded_k, 128) * 4, 16);
    const int sum_bytes = 2 * 2 * kConsumers * batch_rows * kPanelRows * 4;
    for (const int size : {primary ? kPrimarySharedBytes : kOtherSharedBytes, kWholeSharedBytes}) {
      const int room = std::max(size - row_bytes - scale_bytes - sum_bytes, 0);
      stages = std::min(room / stage_bytes, kMaxStages) / kConsumers * kConsumers;
      bytes = size;
      if (stages * stage_bytes >= kLeastRingBytes) break;
    }
    rows = stages * stage_bytes;
    row_scales = rows + row_bytes;
    sums = row_scales + scale_bytes;
  }
};

}  // namespace tokenyard::sm90::split_k
