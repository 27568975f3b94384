#include "core/number.h"

#include <gtest/gtest.h>

#include <cmath>

namespace tokenyard {
namespace {

struct Format {
  int mantissa_bits;
  int bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  int infinity() const { return (2 * bias + 1) << mantissa_bits; }

  // By the definition. For the bits of infinity, the value that they would have if they were finite.
  double value(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits);
    if (exponent == 0) return std::ldexp(mantissa, 1 - bias - mantissa_bits);
    return std::ldexp(mantissa + (1 << mantissa_bits), exponent - bias - mantissa_bits);
  }
};

class Number : public testing::TestWithParam<Format> {};

TEST_P(Number, EveryFiniteValueConvertsExactly) {
  const Format& format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto value = static_cast<float>(format.value(bits));
    ASSERT_EQ(format.widen(bits), value);
    ASSERT_EQ(format.widen(bits | 0x8000), -value);
    ASSERT_EQ(format.narrow(value), bits);
    ASSERT_EQ(format.narrow(-value), bits | 0x8000);
  }
}

TEST_P(Number, EveryMidpointRoundsToEven) {
  const Format& format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto midpoint = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
    ASSERT_EQ(format.narrow(midpoint), bits + bits % 2);
    ASSERT_EQ(format.narrow(std::nextafter(midpoint, 0.0F)), bits);
    ASSERT_EQ(format.narrow(std::nextafter(midpoint, INFINITY)), bits + 1);
  }
}

TEST_P(Number, InfinityAndNanSurvive) {
  const Format& format = GetParam();
  EXPECT_EQ(format.widen(format.narrow(-INFINITY)), -INFINITY);
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(format.widen(format.narrow(same_bits<float>(nan)))));
  }
}

INSTANTIATE_TEST_SUITE_P(Sixteen, Number,
                         testing::Values(Format{7, 127, from_bfloat16, to_bfloat16},
                                         Format{10, 15, from_float16, to_float16}));

}  // namespace
}  // namespace tokenyard
