// How each format cuts a row into blocks and scales them. The CPU and the GPU run this same code.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "formats/minifloat.h"
#include "tokenyard/limits.h"
#include "tokenyard/quantize.h"

namespace tokenyard {

inline constexpr Format kLastFormat = Format::kInt4G128;

TY_HD constexpr bool is_int4(Format format) {
  return format >= Format::kInt4G32 && format <= Format::kInt4G128;
}
TY_HD constexpr bool is_e2m1(Format format) { return format == Format::kMxfp4 || format == Format::kNvfp4; }
TY_HD constexpr bool has_4_bits(Format format) { return is_e2m1(format) || is_int4(format); }
TY_HD constexpr bool has_float_scales(Format format) {
  return format == Format::kFp8 || format == Format::kFp8Block || format == Format::kFp8Row;
}

TY_HD constexpr bool is_weight_format(Format format) {
  return format <= kLastFormat && format != Format::kLogfmt;
}
TY_HD constexpr bool is_row_format(Format format) {
  return is_weight_format(format) && format != Format::kFp8Block && !is_int4(format);
}

// Whether no element can be encoded until the whole row has been read.
TY_HD constexpr bool has_row_scale(Format format) {
  return format == Format::kNvfp4 || format == Format::kFp8Row;
}

// Always a power of two. kFp8Row's one block is as wide as a row can be.
TY_HD constexpr int block_width(Format format) {
  static_assert((kMaxWidth & (kMaxWidth - 1)) == 0);
  if (format == Format::kFp8Row) return kMaxWidth;
  if (format == Format::kNvfp4) return 16;
  if (format == Format::kInt4G64) return 64;
  return format == Format::kMxfp8 || format == Format::kMxfp4 || format == Format::kInt4G32 ? 32 : 128;
}

// Of INT4 weights that have no zero points of their own.
inline constexpr int kDefaultZeroPoint = 8;

// A row's elements, its scales and its outer scale each live in a plane. Zero points have none, since only
// weights have them.
enum Plane : std::uint8_t { kData, kScales, kOuter };
inline constexpr int kPlanes = 3;

struct RowShape {
  int count[kPlanes] = {};  // Entries in a row of each plane.
  DType dtype[kPlanes] = {DType::kUInt8, DType::kUInt8, DType::kFloat32};

  RowShape() = default;
  RowShape(Format format, DType plain, int width) {
    count[kData] = has_4_bits(format) ? ceil_div(width, 2) : width;
    if (format == Format::kPlain) {
      dtype[kData] = plain;
      return;
    }
    count[kScales] = ceil_div(width, block_width(format));
    count[kOuter] = format == Format::kNvfp4 ? 1 : 0;
    if (has_float_scales(format)) dtype[kScales] = DType::kFloat32;
    if (is_int4(format)) dtype[kScales] = plain == DType::kFloat16 ? plain : DType::kBFloat16;
  }

  TY_HD int bytes(int plane) const { return count[plane] * size_of(dtype[plane]); }
};

struct Planes {
  Matrix of[kPlanes];

  Planes() = default;
  explicit Planes(const Values& values)
      : of{Matrix(values.data), Matrix(values.scales), Matrix(values.outer_scale)} {}
};

struct BlockScale {
  float divisor;       // An element is its value over this.
  std::uint32_t bits;  // As stored.
};

// Scales never go below the least normal float, so that a block of zeros divides safely.
TY_HD float least_scale(float wanted) { return wanted < 0x1p-126F ? 0x1p-126F : wanted; }

// For a row whose largest magnitude_bits are `amax`.
TY_HD float outer_scale_for(std::uint32_t amax) {
  if (amax >= kInfinityBits) return quiet_nan();
  const float wanted = same_bits<float>(amax) / (kLargestE4m3 * kLargestE2m1);
  return wanted < 0x1p-116F ? 0x1p-116F : wanted;  // Normal even when multiplied by the least block scale.
}

// For a block whose largest magnitude_bits are `amax`. Powers of two round up, so that no value is clipped.
// INT4's scales are in int4.h.
TY_HD BlockScale block_scale(Format format, std::uint32_t amax, bool round_scale, float outer) {
  if (amax >= kInfinityBits) return {quiet_nan(), format == Format::kNvfp4 ? 0x7fU : 0xffffffffU};
  const float wanted = same_bits<float>(amax) / (is_e2m1(format) ? kLargestE2m1 : kLargestE4m3);
  if (format == Format::kNvfp4) {
    const std::uint32_t rounded = E4m3::encode(wanted / outer) & 0x7fU;
    const std::uint32_t bits = rounded == 0 ? 1 : rounded;
    return {E4m3::decode(bits) * outer, bits};
  }
  auto bits = same_bits<std::uint32_t>(least_scale(wanted));
  if (round_scale || !has_float_scales(format)) bits = (bits + 0x7fffffU) & kInfinityBits;
  return {same_bits<float>(bits), has_float_scales(format) ? bits : bits >> 23};
}

// Quantises rows of `x` into the same rows of `to`.
struct QuantizeJob {
  Format format = Format::kPlain;
  bool round_scale = false;
  int width = 0;
  Matrix x;
  Matrix given_outer;
  Planes to;

  TY_HD void store_scale(std::int64_t row, int block, const BlockScale& scale) const {
    const Row scales = to.of[kScales].row(row);
    if (has_float_scales(format)) {
      scales.at<std::uint32_t>(block) = scale.bits;
    } else {
      scales.at<std::uint8_t>(block) = static_cast<std::uint8_t>(scale.bits);
    }
  }
};

// The 128 × 128 blocks of a stack of matrices, numbered along the rows of their scales.
struct Tiles128 {
  std::int64_t rows;
  std::int64_t matrix_rows;
  int width;
  std::int64_t gap = 0;  // Bytes in x between the end of one matrix's rows and the next matrix.

  struct Span {
    std::int64_t scale_row, first_row, end_row;
    int block;
    std::int64_t skipped;  // The gaps before it.
  };

  TY_HD std::int64_t down() const { return ceil_div<std::int64_t>(matrix_rows, 128); }
  TY_HD std::int64_t scale_rows() const { return rows == 0 ? 0 : rows / matrix_rows * down(); }
  TY_HD std::int64_t count() const { return scale_rows() * ceil_div(width, 128); }

  TY_HD Span span(std::int64_t index) const {
    const std::int64_t scale_row = index / ceil_div(width, 128);
    const std::int64_t inside = scale_row % down() * 128;
    const std::int64_t first = scale_row / down() * matrix_rows + inside;
    return {scale_row, first, first + (matrix_rows - inside < 128 ? matrix_rows - inside : 128),
            static_cast<int>(index % ceil_div(width, 128)), scale_row / down() * gap};
  }
};

}  // namespace tokenyard
