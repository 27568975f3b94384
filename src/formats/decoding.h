// Reads values in any format, on the host and the device.
#pragma once

#include <cstdint>

#include "formats/scaling.h"

namespace tokenyard {

TY_HD constexpr int scale_bytes(Format format) {
  if (is_int4(format)) return 2;
  return has_float_scales(format) ? 4 : 1;
}

// A block's scale, from the bits that are stored, in any format but INT4.
TY_HD float decode_scale(Format format, std::uint32_t bits) {
  if (has_float_scales(format)) return same_bits<float>(bits);
  if (format == Format::kNvfp4) return E4m3::decode(bits);
  if (bits == 0xffU) return quiet_nan();
  return bits == 0 ? 0x1p-127F : same_bits<float>(bits << 23);
}

// INT4's scales have either 16-bit type.
TY_HD float decode_int4_scale(DType dtype, std::uint32_t bits) {
  const auto half = static_cast<std::uint16_t>(bits);
  return dtype == DType::kFloat16 ? from_float16(half) : from_bfloat16(half);
}

// One row of values, less its outer scale.
struct ValueRow {
  Format format;
  DType dtype;  // Of a plain row.
  Row data;
  Row scales;
  DType scale_dtype = DType::kBFloat16;  // These two are for INT4.
  Row zero_points{};                     // Null if it has none.

  TY_HD int block_of(int column) const { return column >> lowest_bit(block_width(format)); }

  TY_HD std::uint32_t scale_bits(int column) const {
    const int block = block_of(column);
    if (is_int4(format)) return scales.at<std::uint16_t>(block);
    return has_float_scales(format) ? scales.at<std::uint32_t>(block) : scales.at<std::uint8_t>(block);
  }

  TY_HD float scale(int column) const {
    const std::uint32_t bits = scale_bits(column);
    return is_int4(format) ? decode_int4_scale(scale_dtype, bits) : decode_scale(format, bits);
  }

  TY_HD int zero_point(int column) const {
    return zero_points.data != nullptr ? zero_points.at<std::uint8_t>(block_of(column)) : kDefaultZeroPoint;
  }

  TY_HD std::uint32_t code(int column) const {
    if (!has_4_bits(format)) return data.at<std::uint8_t>(column);
    return data.at<std::uint8_t>(column / 2) >> (column % 2 * 4) & 0xfU;
  }

  // Of a quantised row.
  TY_HD float value(int column) const {
    const std::uint32_t bits = code(column);
    if (is_int4(format))
      return static_cast<float>(static_cast<int>(bits) - zero_point(column)) * scale(column);
    return (is_e2m1(format) ? E2m1::decode(bits) : E4m3::decode(bits)) * scale(column);
  }
};

// A matrix in any format that rows can have, as kernels take it.
struct ValueMatrix {
  Format format = Format::kPlain;
  Planes planes;

  ValueMatrix() = default;
  explicit ValueMatrix(const Values& values) : format(values.format), planes(values) {}

  TY_HD ValueRow row(std::int64_t index) const {
    return {format, planes.of[kData].dtype, planes.of[kData].row(index), planes.of[kScales].row(index)};
  }
  TY_HD float outer(std::int64_t index) const {
    return planes.of[kOuter] ? planes.of[kOuter].row(index).at<float>(0) : 1.0F;
  }
};

// Whether the quantised rows of `width` values in `data` can be read 8 at a time.
TY_HD bool has_vec8_rows(Format format, const Matrix& data, int width) {
  const int bytes = has_4_bits(format) ? 4 : 8;
  return format != Format::kPlain && width % 8 == 0 && data.column_step == 1 && data.row_step % bytes == 0 &&
         reinterpret_cast<std::uintptr_t>(data.data) % bytes == 0;
}

// The values in a row of `values`, however many of them an element packs.
inline std::int64_t width_of(const Values& values) {
  return values.data.shape[values.data.ndim - 1] * (has_4_bits(values.format) ? 2 : 1);
}

}  // namespace tokenyard
