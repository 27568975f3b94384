// Moves weight rows between a checkpoint's layout and panels. The CPU and the GPU run this same code.
#pragma once

#include <cmath>
#include <cstdint>

#include "gemm/common/panels.h"

namespace tokenyard {

struct RepackJob {
  Repacking repacking = Repacking::kNone;
  int groups = 0;
  int n = 0;
  int k = 0;
  WeightView stored;
  Panels panels;
  UnitLayout layout;
  int first_row = 0;  // In the panels, stored row r is row first_row + r × row_step.
  int row_step = 1;
  int* inexact = nullptr;  // Set if a row cannot be repacked exactly. Without it, the job unpacks.

  TY_HD std::int64_t rows() const { return std::int64_t{groups} * n; }

  TY_HD void run(std::int64_t index) const {
    const int group = static_cast<int>(index / n);
    const int row = first_row + static_cast<int>(index % n) * row_step;
    const RowInPanel place{stored.row(group, static_cast<int>(index % n)), panels.at(group, row / kPanelRows),
                           row % kPanelRows};
    if (inexact == nullptr) return unpack(place);
    if (repacking == Repacking::kFor16BitRows) return repack(place);
    if (!(is_int4(stored.format) ? repack_int4_for_fp8(place) : repack_mxfp4_for_fp8(place))) *inexact = 1;
  }

 private:
  struct RowInPanel {
    ValueRow values;
    std::byte* panel;
    int row;
  };

  TY_HD int block() const { return block_width(stored.format); }

  // Each of these is of the span, or the block, that starts at `column`.
  TY_HD std::uint32_t& word(const RowInPanel& place, int column, int thread) const {
    std::byte* words = unit(place, column) + UnitLayout::elements(place.row, thread);
    return reinterpret_cast<std::uint32_t*>(words)[column % kUnitWidth / kWordSpan];
  }
  template <class T>
  TY_HD T& scale(const RowInPanel& place, int column) const {
    return reinterpret_cast<T*>(unit(place, column) +
                                layout.scales(place.row))[column % kUnitWidth / block()];
  }
  TY_HD std::uint8_t& zero_point(const RowInPanel& place, int column) const {
    std::byte* zero_points = unit(place, column) + layout.zero_points(place.row);
    return reinterpret_cast<std::uint8_t*>(zero_points)[column % kUnitWidth / block()];
  }
  TY_HD std::byte* unit(const RowInPanel& place, int column) const {
    return place.panel + layout.start(column / kUnitWidth);
  }

  TY_HD int weight(int thread, int nibble, bool sign) const {
    return weight_in_word(stored.format, repacking, thread, nibble, sign);
  }

  TY_HD void repack(const RowInPanel& place) const {
    const ValueRow& from = place.values;
    for (int column = 0; column < k; column += kWordSpan) {
      for (int thread = 0; thread < 4; ++thread) {
        std::uint32_t bits = 0;
        for (int nibble = 0; nibble < 8; ++nibble) {
          const std::uint32_t code = (from.code(column + weight(thread, nibble, false)) & 7) |
                                     (from.code(column + weight(thread, nibble, true)) & 8);
          bits |= code << 4 * nibble;
        }
        word(place, column, thread) = bits;
      }
    }
    for (int column = 0; column < k; column += block()) {
      if (is_int4(stored.format)) {
        scale<std::uint16_t>(place, column) = static_cast<std::uint16_t>(from.scale_bits(column));
      } else {
        scale<std::uint8_t>(place, column) = static_cast<std::uint8_t>(from.scale_bits(column));
      }
      if (layout.zero_point_bytes != 0)
        zero_point(place, column) = static_cast<std::uint8_t>(from.zero_point(column));
    }
  }

  TY_HD void unpack(const RowInPanel& place) const {
    const ValueRow& to = place.values;
    for (int column = 0; column < k; column += kWordSpan) {
      std::uint32_t codes[kWordSpan] = {};
      for (int i = 0; i < kWordSpan; ++i) {
        const std::uint32_t code = word(place, column, i / 8) >> i % 8 * 4;
        codes[weight(i / 8, i % 8, false)] |= code & 7;
        codes[weight(i / 8, i % 8, true)] |= code & 8;
      }
      for (int i = 0; i < kWordSpan; i += 2)
        to.data.at<std::uint8_t>((column + i) / 2) = static_cast<std::uint8_t>(codes[i] | codes[i + 1] << 4);
    }
    for (int column = 0; column < k; column += block()) {
      const int index = column / block();
      if (is_int4(stored.format)) {
        to.scales.at<std::uint16_t>(index) = scale<std::uint16_t>(place, column);
      } else if (repacking == Repacking::kFor16BitRows) {
        to.scales.at<std::uint8_t>(index) = scale<std::uint8_t>(place, column);
      } else {
        const std::uint32_t bytes = scale<std::uint16_t>(place, column / kUnitWidth * kUnitWidth);
        to.scales.at<std::uint8_t>(index) =
            static_cast<std::uint8_t>(RebasedScales::base(bytes) + RebasedScales::place(bytes, index % 2));
      }
      if (layout.zero_point_bytes != 0) to.zero_points.at<std::uint8_t>(index) = zero_point(place, column);
    }
  }

  TY_HD int block_end(int column) const { return column + block() < k ? column + block() : k; }

  // Such a block's scale may be anything, and is often far from the others.
  TY_HD bool is_zero_block(const ValueRow& values, int column) const {
    for (int i = column; i < block_end(column); ++i) {
      if (values.value(i) != 0.0F) return false;
    }
    return true;
  }

  TY_HD bool repack_mxfp4_for_fp8(const RowInPanel& place) const {
    constexpr int kNan = 255;
    int lowest = RebasedScales::kLargestBase;
    int highest = 0;
    for (int column = 0; column < k; column += kWordSpan) {
      if (is_zero_block(place.values, column)) continue;
      const int exponent = static_cast<int>(place.values.scale_bits(column));
      lowest = exponent < lowest ? exponent : lowest;
      highest = exponent > highest ? exponent : highest;
    }
    const int base = lowest / 4 * 4;
    if (highest == kNan || highest - base >= RebasedScales::kPlaces) return false;
    repack(place);
    for (int column = 0; column < k; column += kWordSpan) {
      auto& byte = scale<std::uint8_t>(place, column);
      byte = static_cast<std::uint8_t>(RebasedScales::byte(is_zero_block(place.values, column) ? base : byte,
                                                           base, column / kWordSpan % 2));
    }
    return true;
  }

  // The kernel divides each scale by the next, so none may be zero or extreme.
  TY_HD bool repack_int4_for_fp8(const RowInPanel& place) const {
    repack(place);
    std::uint16_t last = stored.scale_dtype() == DType::kFloat16 ? to_float16(1.0F) : to_bfloat16(1.0F);
    for (int column = 0; column < k; column += block()) {
      if (!is_zero_block(place.values, column)) {
        const float size = fabsf(place.values.scale(column));
        if (!(size >= 0x1p-40F && size <= 0x1p40F)) return false;
        last = scale<std::uint16_t>(place, column);
        continue;
      }
      scale<std::uint16_t>(place, column) = last;
      if (layout.zero_point_bytes != 0) zero_point(place, column) = kDefaultZeroPoint;
      for (int span = column; span < block_end(column); span += kWordSpan) {
        for (int thread = 0; thread < 4; ++thread)
          word(place, span, thread) = kDefaultZeroPoint * 0x11111111U;
      }
    }
    return true;
  }
};

namespace gpu {
// It gives the job its own `inexact` if `repacks`, and then waits for the answer. Returns whether all is
// exact.
bool run(RepackJob job, bool repacks, Device device, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
