// An int by which a kernel divides. The host works out its reciprocal, since a GPU takes over a hundred
// cycles for an integer division.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tokenyard {

class Divisor {
 public:
  // `value` is positive.
  Divisor(int value = 1) : value_(value), reciprocal_((std::uint64_t{1} << 63) / value + 1) {}

  TY_HD operator int() const { return value_; }

  // Exact for any `number` that is not negative, since its product with the value is under 2^62.
  TY_HD friend int operator/(int number, const Divisor& by) {
    __extension__ using Wide = unsigned __int128;
    return static_cast<int>(Wide{2 * static_cast<std::uint32_t>(number)} * by.reciprocal_ >> 64);
  }
  TY_HD friend int operator%(int number, const Divisor& by) { return number - number / by * by.value_; }

 private:
  int value_;
  std::uint64_t reciprocal_;
};

}  // namespace tokenyard
