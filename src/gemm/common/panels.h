// The layout of repacked weights.
//
// A *panel* is 64 weight rows, the M of one wgmma, and is contiguous. It is a run of *units*, each 64 of k:
//
//   elements      32 bytes for each weight row: 8 for each thread of a quad, in the order of its unpacking
//   scales        for each weight row, those of the blocks that start in this unit
//   zero points   likewise, if there are any
//
// So a stage is one long copy for each panel, and a thread loads only its own weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/common/problem.h"

namespace tokenyard {

inline constexpr int kPanelRows = 64;
inline constexpr int kUnitWidth = 64;
inline constexpr int kUnitElementBytes = kPanelRows * kUnitWidth / 2;

// A thread's 8 weights in 32 of k share a word.
inline constexpr int kWordSpan = 32;

// MXFP4 for FP8 rows becomes E5M2, which holds every E2M1 under 27 neighbouring powers of two. So the low
// bits of a scale's byte say how far its exponent is above its row's base. The rest of a unit's two bytes has
// that base, which is a multiple of 4.
struct RebasedScales {
  static constexpr int kPlaces = 27;
  static constexpr int kLargestBase = 240;
  static constexpr std::uint32_t kPlaceMask = 31;

  TY_HD static std::uint32_t byte(int exponent, int base, int span) {
    return (exponent - base) | (base / 4 >> 3 * span & 7) << 5;
  }
  TY_HD static std::uint32_t place(std::uint32_t bytes, int span) { return bytes >> 8 * span & kPlaceMask; }
  TY_HD static std::uint32_t base(std::uint32_t bytes) { return (bytes >> 3 & 0x1cU) | (bytes >> 8 & 0xe0U); }
};

struct UnitLayout {
  int scale_bytes = 0;  // These two are for each weight row.
  int zero_point_bytes = 0;
  int shift = 0;  // 1 if a block spans two units, so that only the even one has scales.

  UnitLayout() = default;
  UnitLayout(Format format, bool zero_points)
      : scale_bytes(ceil_div(kUnitWidth, block_width(format)) * tokenyard::scale_bytes(format)),
        zero_point_bytes(zero_points ? ceil_div(kUnitWidth, block_width(format)) : 0),
        shift(block_width(format) > kUnitWidth ? 1 : 0) {}

  // Where a unit starts in its panel, or how long that many units are.
  TY_HD int start(int unit) const {
    return unit * kUnitElementBytes +
           ((unit + shift) >> shift) * kPanelRows * (scale_bytes + zero_point_bytes);
  }
  TY_HD bool has_scales(int unit) const { return (unit & shift) == 0; }

  // These three count from the start of a unit. Rows change places so that four neighbours, and four that are
  // two apart, lie in different banks of shared memory.
  TY_HD static int elements(int row, int thread) { return (row ^ (row >> 2 & 1)) * 32 + thread * 8; }
  TY_HD int scales(int row) const { return kUnitElementBytes + row * scale_bytes; }
  TY_HD int zero_points(int row) const { return scales(kPanelRows) + row * zero_point_bytes; }
};

// Which of a span's 32 weights a nibble of a thread's word has. For MXFP4 with FP8 rows, its sign is another
// weight's: a byte permute looks up four magnitudes, and the four signs are then in the top bits of the
// bytes.
TY_HD int weight_in_word(Format format, Repacking repacking, int thread, int nibble, bool sign) {
  if (repacking == Repacking::kFor16BitRows) return nibble % 4 * 8 + 2 * thread + nibble / 4;
  if (is_int4(format)) return nibble % 2 * 16 + 4 * thread + nibble / 2;
  return sign ? (1 - nibble % 2) * 16 + 4 * thread + nibble / 2 : nibble / 4 * 16 + 4 * thread + nibble % 4;
}

// The panels that repacked Weights lie in, from the one with their first row.
struct Panels {
  std::byte* first = nullptr;
  std::int64_t group_step = 0;
  int panel_bytes = 0;

  Panels() = default;
  explicit Panels(const Weights& w)
      : group_step(w.data.strides[0]),
        panel_bytes(static_cast<int>(w.data.strides[1] / w.row_step) * kPanelRows) {
    first = w.data.as<std::byte>() - std::int64_t{w.first_row % kPanelRows} * (panel_bytes / kPanelRows);
  }

  TY_HD std::byte* at(int group, int panel) const {
    return first + group * group_step + std::int64_t{panel} * panel_bytes;
  }
};

inline bool is_repacked(const Values& w) { return w.repacking != Repacking::kNone; }

// Whether the weights are whole panels, or gate and up alternate in them.
inline bool fills_panels(const GemmProblem& problem) {
  const Weights& w = problem.w;
  return w.row_step == 2 || (w.n() % kPanelRows == 0 && problem.up_or_w().first_row % kPanelRows == 0);
}

inline UnitLayout unit_layout(const Values& w) { return {w.format, w.zero_points.ndim != 0}; }

// In scratch memory, as checkpoints store them.
Weights unpacked(const Weights& w, const Context& context);

}  // namespace tokenyard
