// Quantises weights to INT4. The CPU and the GPU run this same code, one thread to a block.
//
// A block's 16 levels are evenly spaced over a range that holds all its values, and one of them is zero. With
// zero points the range goes from the block's least value to its greatest. Without, it is symmetric, and the
// zero point is 8. Either way no value is more than half a step from a level.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/decoding.h"

namespace tokenyard {

struct Int4Job {
  std::int64_t rows = 0;
  int width = 0;
  int block_values = 0;
  Matrix x, data, scales;
  Matrix zero_points;  // Optional.

  TY_HD int blocks() const { return ceil_div(width, block_values); }

  TY_HD void quantize_block(std::int64_t row, int block) const {
    const int first = block * block_values;
    const int end = first + block_values < width ? first + block_values : width;
    const float scale = store_scale(row, block, range_of(row, first, end));
    const auto zero =
        static_cast<float>(zero_points ? zero_points.row(row).at<std::uint8_t>(block) : kDefaultZeroPoint);
    for (int column = first; column < end; column += 2) {
      const int even = to_nibble(rintf(x.real(row, column) / scale) + zero);
      const int odd = to_nibble(rintf(x.real(row, column + 1) / scale) + zero);
      data.row(row).at<std::uint8_t>(column / 2) = static_cast<std::uint8_t>(even | odd << 4);
    }
  }

 private:
  // How far the levels must reach on each side of zero, as magnitude_bits.
  struct Range {
    std::uint32_t below = 0, above = 0;
  };

  // A NaN gives 0.
  TY_HD static int to_nibble(float level) {
    return level > 0 ? static_cast<int>(level < 15 ? level : 15) : 0;
  }

  TY_HD Range range_of(std::int64_t row, int first, int end) const {
    Range range;
    for (int column = first; column < end; ++column) {
      const float value = x.real(row, column);
      const std::uint32_t size = magnitude_bits(value);
      if ((value < 0 || !zero_points) && size > range.below) range.below = size;
      if ((!(value < 0) || !zero_points) && size > range.above) range.above = size;
    }
    return range;
  }

  // Stores the block's scale, rounded up, and its zero point. Returns the scale as it is stored.
  TY_HD float store_scale(std::int64_t row, int block, Range range) const {
    const auto below = same_bits<float>(range.below), above = same_bits<float>(range.above);
    const bool finite = range.below < kInfinityBits && range.above < kInfinityBits;
    // Halved first, so that the sum cannot overflow.
    const float wanted = finite ? least_scale(fmaf(below, 0.5F, above * 0.5F) / 7.5F) : quiet_nan();
    std::uint16_t bits = scales.dtype == DType::kFloat16 ? to_float16(wanted) : to_bfloat16(wanted);
    if (decode_int4_scale(scales.dtype, bits) < wanted) ++bits;
    scales.row(row).at<std::uint16_t>(block) = bits;
    const float scale = decode_int4_scale(scales.dtype, bits);
    if (zero_points)
      zero_points.row(row).at<std::uint8_t>(block) =
          static_cast<std::uint8_t>(to_nibble(rintf(below / scale)));
    return scale;
  }
};

namespace cpu {
void quantize(const Int4Job& job, const Context& context);
}
namespace gpu {
void quantize(const Int4Job& job, Device device, const Context& context);
}

}  // namespace tokenyard
