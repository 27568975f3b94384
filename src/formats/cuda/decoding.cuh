// Widens a lane's 8 values from any format, in two steps so that many loads can be in flight.
#pragma once

#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "formats/decoding.h"

namespace tokenyard::gpu {

struct CodedVec8 {
  uint2 codes;  // 4-bit codes fill only x. INT4's zero point is then in y.
  std::uint32_t scale;
};

// For rows that has_vec8_rows() takes.
__device__ inline CodedVec8 fetch_vec8(const ValueRow& row, int column) {
  if (has_4_bits(row.format)) {
    return {{*reinterpret_cast<const std::uint32_t*>(row.data.data + column / 2),
             static_cast<std::uint32_t>(row.zero_point(column))},
            row.scale_bits(column)};
  }
  return {*reinterpret_cast<const uint2*>(row.data.data + column), row.scale_bits(column)};
}

// `format` and `scale_dtype` are those of the row that it was fetched from.
__device__ inline void decode_vec8(Format format, DType scale_dtype, const CodedVec8& coded, float outer,
                                   Vec8& values) {
  if (is_int4(format)) {
    // At the foot of the mantissa of 2^23, an integer's bits add its value to that.
    constexpr std::uint32_t kTwoTo23 = 0x4b000000U;
    const float zero = same_bits<float>(kTwoTo23 | coded.codes.y);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = same_bits<float>(kTwoTo23 | (coded.codes.x >> (4 * i) & 0xfU)) - zero;
  } else if (is_e2m1(format)) {
    // Moved to the foot of a float16's exponent, an E2M1's bits are 2^-14 of its value.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t codes = coded.codes.x >> (4 * i) & 0x000f000fU;
      const auto pair = same_bits<__half2_raw>((codes & 0x00070007U) << 9 | (codes & 0x00080008U) << 12);
      const float2 wide = __half22float2(__hmul2(pair, __float2half2_rn(0x1p14F)));
      values[i] = wide.x;
      values[i + 4] = wide.y;
    }
  } else {
    decode_e4m3(coded.codes, values);
  }
  const float scale =
      (is_int4(format) ? decode_int4_scale(scale_dtype, coded.scale) : decode_scale(format, coded.scale)) *
      outer;
#pragma unroll
  for (float& value : values) value *= scale;
}

// Up to 8 values of a row of `width`, one by one, so with any strides. The rest are zeros.
template <DType kType>
__device__ __noinline__ uint4 gather_values(ValueRow row, float outer, int column, int width) {
  unsigned __int128 bits = 0;
#pragma unroll 1
  for (int i = min(column + 8, width) - 1; i >= column; --i) {
    float value = 0;
    if (row.format != Format::kPlain) {
      value = row.value(i) * outer;
    } else if (row.dtype == DType::kBFloat16) {
      value = from_bfloat16(row.data.at<std::uint16_t>(i));
    } else {
      value = from_float16(row.data.at<std::uint16_t>(i));
    }
    bits = bits << 16 | pack<kType>(value, 0.0F);
  }
  return same_bits<uint4>(bits);
}

}  // namespace tokenyard::gpu
