// The 16-bit floats, as bit patterns. The conversions have no branches, so that loops over them vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portable.h"

namespace tokenyard {

template <class To, class From>
TY_HD To same_bits(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

TY_HD std::uint32_t pick(bool first, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

TY_HD float from_bfloat16(std::uint16_t bits) { return same_bits<float>(std::uint32_t{bits} << 16); }

TY_HD float from_float16(std::uint16_t bits) {
  const std::uint32_t size = (bits & 0x7fffU) << 13;
  const std::uint32_t normal = size + (112U << 23);
  // A subnormal is its mantissa under the least normal exponent, less the implicit one.
  const auto subnormal = same_bits<std::uint32_t>(same_bits<float>(size + (113U << 23)) - 0x1p-14F);
  const std::uint32_t finite = pick((bits & 0x7c00U) == 0, subnormal, normal);
  const std::uint32_t wide = pick((bits & 0x7c00U) == 0x7c00U, size | 0x7f800000U, finite);
  return same_bits<float>(wide | ((bits & 0x8000U) << 16));
}

// Both round to nearest, ties to even.
TY_HD std::uint16_t to_bfloat16(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return static_cast<std::uint16_t>(pick((bits & 0x7fffffffU) > 0x7f800000U, 0x7fc0U, rounded));
}

TY_HD std::uint16_t to_float16(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t size = bits & 0x7fffffffU;
  const std::uint32_t normal = (size - (112U << 23) + 0xfffU + ((size >> 13) & 1U)) >> 13;
  // Adding a half leaves a subnormal's rounded mantissa in the lowest bits.
  const std::uint32_t subnormal = same_bits<std::uint32_t>(same_bits<float>(size) + 0.5F) - (126U << 23);
  const std::uint32_t huge = pick(size > 0x7f800000U, 0x7e00U, 0x7c00U);
  const std::uint32_t narrow = pick(size >= (143U << 23), huge, pick(size < (113U << 23), subnormal, normal));
  return static_cast<std::uint16_t>(narrow | ((bits >> 16) & 0x8000U));
}

}  // namespace tokenyard
