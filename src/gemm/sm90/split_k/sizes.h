// The sizes of the kernel in gemm/sm90/split_k/. It needs no CUDA, since select_kernel() reads it too.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/common/panels.h"

namespace tokenyard::sm90::split_k {

// A batch is an expert's rows that read its weights together: at most the N of a wgmma. A *narrow* kernel is
// for about one row an expert. A *wide* one is for a layer of more slots. It has an SM to itself, and room
// for 16 rows in any case.
inline constexpr int kNarrowRows = 8;
inline constexpr int kWideRows = 16;
inline constexpr int kNarrowSlots = 32;  // One for each lane of a warp.
inline constexpr int kWideSlots = 1024;  // Every block counts them all.
inline constexpr int kWideGroups = 512;

inline constexpr int kConsumers = 3;  // Warpgroups.
inline constexpr int kMaxStages = 4 * kConsumers;

TY_HD constexpr bool is_wide(int batch_rows) { return batch_rows > kNarrowRows; }

// How many rows have room in shared memory. If that is odd, a row's bytes spread over all the banks.
TY_HD constexpr int row_pitch(int batch_rows) { return is_wide(batch_rows) ? kWideRows + 1 : batch_rows; }

TY_HD constexpr int epilogue_threads(int batch_rows) { return is_wide(batch_rows) ? 128 : kPanelRows; }

// Of the consumers, the epilogue and the producer.
TY_HD constexpr int block_threads(int batch_rows) {
  return 128 * kConsumers + epilogue_threads(batch_rows) + 32;
}

// A row's sums for both halves of a tile, and padding that puts every second row 8 banks further on.
inline constexpr int kSumPitch = 2 * kPanelRows + 4;

// An SM holds a narrow block of each of two GEMMs, so that the second loads its weights while the first ends.
// The second takes more than half, or two of its blocks would crowd into each SM that comes free early. A
// block whose rows leave too little of that for weights in flight takes the whole SM.
inline constexpr int kPrimarySharedBytes = 108 * 1024;
inline constexpr int kOtherSharedBytes = 116 * 1024;
inline constexpr int kWholeSharedBytes = 226 * 1024;
inline constexpr int kLeastRingBytes = 48 * 1024;

// A stage has 64 weight rows: 4 units of a panel, or else two lines of 128 bytes, which memory delivers
// together.
inline constexpr int kStageUnits = 4;
inline constexpr int kStageLines = 2;

inline int stage_width(const Values& w) {
  return is_repacked(w) ? kStageUnits * kUnitWidth : kStageLines * 128 / size_of(w.data.dtype);
}

inline bool multiplies_in_fp8(const Values& w) {
  return w.format != Format::kPlain && w.repacking != Repacking::kFor16BitRows;
}

// In a wide block's shared memory.
struct SlotCounts {
  int of_expert[kWideGroups];
  std::int16_t experts[kWideSlots];  // Of each slot, or -1.
};

// Offsets in a block's shared memory. It starts with the stages.
struct SharedLayout {
  int stage_bytes = 0;
  int stages = 0;  // A multiple of kConsumers, so that each stage has one reader. It may be 0.
  int padded_k = 0;
  int rows = 0;
  int row_scales = 0;
  int sums = 0;  // For two tiles, each with two halves.
  int counts = 0;
  int bytes = 0;

  SharedLayout() = default;
  SharedLayout(const Weights& w, int batch_rows, bool primary)
      : stage_bytes(is_repacked(w) ? unit_layout(w).start(kStageUnits) : kStageLines * kPanelRows * 128),
        padded_k(round_up(w.k(), stage_width(w))) {
    const int row_bytes = row_pitch(batch_rows) * padded_k * (multiplies_in_fp8(w) ? 1 : 2);
    const int scale_bytes = round_up(batch_rows * ceil_div(padded_k, 128) * 4, 16);
    const int sum_bytes = 2 * kConsumers * batch_rows * kSumPitch * 4;
    const int count_bytes = is_wide(batch_rows) ? sizeof(SlotCounts) : 0;
    const int part = primary ? kPrimarySharedBytes : kOtherSharedBytes;
    for (const int size : {is_wide(batch_rows) ? kWholeSharedBytes : part, kWholeSharedBytes}) {
      const int room = std::max(size - row_bytes - scale_bytes - sum_bytes - count_bytes, 0);
      stages = std::min(room / stage_bytes, kMaxStages) / kConsumers * kConsumers;
      bytes = size;
      if (stages * stage_bytes >= kLeastRingBytes) break;
    }
    rows = stages * stage_bytes;
    row_scales = rows + row_bytes;
    sums = row_scales + scale_bytes;
    counts = sums + sum_bytes;
  }
};

}  // namespace tokenyard::sm90::split_k
