// A vec8 is 8 neighbouring values of a row: what one lane loads or stores in one access of 16 bytes, if they
// have 16 bits. Neighbouring lanes together hold a block of values that share a scale.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/cuda/device.cuh"
#include "core/matrix.h"
#include "formats/minifloat.h"

namespace tokenyard::gpu {

using Vec8 = float[8];

template <DType kType>
__device__ void unpack_vec8(uint4 packed, Vec8& values) {
  const std::uint32_t pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<kType>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

template <DType kType>
__device__ uint4 pack_vec8(const Vec8& v) {
  return {pack<kType>(v[0], v[1]), pack<kType>(v[2], v[3]), pack<kType>(v[4], v[5]), pack<kType>(v[6], v[7])};
}

// Up to 8 of `count` 16-bit elements, one by one, for rows that 16-byte accesses cannot take. The rest are
// zeros.
__device__ inline uint4 gather_vec8(Row from, int count) {
  unsigned __int128 bits = 0;
#pragma unroll 1
  for (int i = min(count, 8) - 1; i >= 0; --i) bits = bits << 16 | from.at<std::uint16_t>(i);
  return same_bits<uint4>(bits);
}

__device__ inline void scatter_vec8(uint4 packed, Row to, int count) {
  auto bits = same_bits<unsigned __int128>(packed);
#pragma unroll 1
  for (int i = 0; i < min(count, 8); ++i, bits >>= 16)
    to.at<std::uint16_t>(i) = static_cast<std::uint16_t>(bits);
}

// Of a 16-bit matrix that is `width` wide. What lies past that reads as zeros, and is not written.
__device__ inline uint4 load_vec8(const Matrix& matrix, int row, int column, int width) {
  const Row from = matrix.row(row).from(column);
  if (column + 8 <= width && matrix.aligned()) return *reinterpret_cast<const uint4*>(from.data);
  return gather_vec8(from, width - column);
}

__device__ inline void store_vec8(uint4 packed, const Matrix& matrix, int row, int column, int width) {
  const Row to = matrix.row(row).from(column);
  if (column + 8 > width || !matrix.aligned()) return scatter_vec8(packed, to, width - column);
  *reinterpret_cast<uint4*>(to.data) = packed;
}

// The largest magnitude, as magnitude_bits gives it.
__device__ inline std::uint32_t amax_of(const Vec8& values) {
  std::uint32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = max(amax, magnitude_bits(value));
  return amax;
}

// The largest `value` among each run of `lanes` lanes.
__device__ inline std::uint32_t max_across(std::uint32_t value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Divides as the CPU does, at a fraction of the cost: one correction makes the product by the reciprocal
// exact.
__device__ inline void divide(Vec8& values, float divisor) {
  const float reciprocal = __frcp_rn(divisor);
#pragma unroll
  for (float& value : values) {
    const float guess = value * reciprocal;
    // A guess that has overflowed saturates as it is.
    value = fabsf(guess) < 0x1p100F ? fmaf(-fmaf(guess, divisor, -value), reciprocal, guess) : guess;
  }
}

__device__ inline uint2 encode_e4m3(const Vec8& v) {
  const auto pair = [&](int i) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({v[i], v[i + 1]}, __NV_SATFINITE, __NV_E4M3);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

__device__ inline void decode_e4m3(uint2 codes, Vec8& values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = static_cast<__nv_fp8x2_storage_t>((i < 2 ? codes.x : codes.y) >> (i % 2 * 16));
    const float2 wide = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    values[2 * i] = wide.x;
    values[2 * i + 1] = wide.y;
  }
}

// As decode_scale(), with no branch. E8M0's 0 is 2^-127, and its 255 is a NaN, as is an infinity times 0.
__device__ inline float decode_e8m0(std::uint32_t exponent) {
  const float power = __uint_as_float(max(exponent << 23, 1U << 22));
  return fmaf(power, 0.0F, power);
}

// What quantising to FP8 with this scale would leave of them.
__device__ inline void round_to_e4m3(Vec8& values, float scale) {
  divide(values, scale);
  decode_e4m3(encode_e4m3(values), values);
#pragma unroll
  for (float& value : values) value *= scale;
}

__device__ inline std::uint32_t encode_e2m1(const Vec8& values) {
  std::uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) codes |= E2m1::encode(values[i]) << (4 * i);
  return codes;
}

}  // namespace tokenyard::gpu
