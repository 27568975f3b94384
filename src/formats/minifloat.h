// The floats of 8 bits and fewer, as bit patterns, for the host and the device.
#pragma once

#include <cstdint>

#include "core/number.h"
#include "core/portable.h"

namespace tokenyard {

inline constexpr std::uint32_t kInfinityBits = 0x7f800000U;

TY_HD float quiet_nan() { return same_bits<float>(0x7fc00000U); }

// These order as magnitudes do, with infinity and then NaN on top, so their maximum loses neither.
TY_HD std::uint32_t magnitude_bits(float value) { return same_bits<std::uint32_t>(value) & 0x7fffffffU; }

// A float with no infinity. `kLargest` is the code of its largest value.
template <int kExponentBits, int kMantissaBits, std::uint32_t kLargest>
struct Minifloat {
  // Rounds to nearest, ties to even, and saturates. A NaN gives the largest value.
  TY_HD static std::uint32_t encode(float value) {
    constexpr std::uint32_t kMax = (kLargest << kDropped) + kRebias;
    const std::uint32_t size = magnitude_bits(value) < kMax ? magnitude_bits(value) : kMax;
    const std::uint32_t normal =
        (size - kRebias + (1U << (kDropped - 1)) - 1 + (size >> kDropped & 1U)) >> kDropped;
    // Adding a number whose last place is the subnormals' spacing rounds to that spacing.
    constexpr std::uint32_t kRounder = kLeastNormal + (kDropped << 23);
    const std::uint32_t subnormal =
        same_bits<std::uint32_t>(same_bits<float>(size) + same_bits<float>(kRounder)) - kRounder;
    return (size < kLeastNormal ? subnormal : normal) | same_bits<std::uint32_t>(value) >> 31 << kSignBit;
  }

  TY_HD static float decode(std::uint32_t code) {
    const std::uint32_t size = code & ((1U << kSignBit) - 1);
    if (size > kLargest) return quiet_nan();
    const float value = size >> kMantissaBits != 0 ? same_bits<float>((size << kDropped) + kRebias)
                                                   : same_bits<float>((size << kDropped) + kLeastNormal) -
                                                         same_bits<float>(kLeastNormal);
    return size == code ? value : -value;
  }

 private:
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr std::uint32_t kDropped = 23 - kMantissaBits;
  static constexpr std::uint32_t kRebias = (128U - (1U << (kExponentBits - 1))) << 23;
  static constexpr std::uint32_t kLeastNormal = kRebias + (1U << 23);
};

using E4m3 = Minifloat<4, 3, 0x7e>;
using E2m1 = Minifloat<2, 1, 0x7>;

inline constexpr float kLargestE4m3 = 448.0F;
inline constexpr float kLargestE2m1 = 6.0F;

}  // namespace tokenyard
