#include <algorithm>
#include <array>

#include "core/cpu.h"
#include "formats/values.h"

namespace tokenyard::cpu {
namespace {

template <class Minifloat, int kCodes>
std::array<float, kCodes> all_values() {
  std::array<float, kCodes> values{};
  for (int code = 0; code < kCodes; ++code) values[code] = Minifloat::decode(code);
  return values;
}

}  // namespace

void dequantize(const ValueRow& row, float outer, int first, int count, float* to) {
  if (row.format == Format::kPlain) return widen(row.data.from(first), row.dtype, count, to);
  static const auto e4m3 = all_values<E4m3, 256>();
  static const auto e2m1 = all_values<E2m1, 16>();
  const int width = block_width(row.format);
  for (int begin = first; begin < first + count;) {
    const int end = std::min(round_up(begin + 1, width), first + count);
    const float scale = row.scale(begin) * outer;
    if (is_int4(row.format)) {
      const int zero = row.zero_point(begin);
      for (int column = begin; column < end; ++column)
        to[column - first] = static_cast<float>(static_cast<int>(row.code(column)) - zero) * scale;
    } else if (is_e2m1(row.format)) {
      for (int column = begin; column < end; ++column) to[column - first] = e2m1[row.code(column)] * scale;
    } else {
      for (int column = begin; column < end; ++column) to[column - first] = e4m3[row.code(column)] * scale;
    }
    begin = end;
  }
}

}  // namespace tokenyard::cpu
