// The formats that combine's sums may travel in, for the host and the device.
//
// A row goes in pieces of 1024 values, each complete in itself:
//   headers   one for each of its 8 blocks of 128 values. fp8: the scale. logfmt: a LogRange
//   bytes     one for each value. fp8: E4M3. logfmt: the low 8 bits of the code
//   pairs     logfmt only: the high 2 bits of each code, four to a byte
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/minifloat.h"
#include "tokenyard/quantize.h"

namespace tokenyard {

inline constexpr int kPieceValues = 1024;
inline constexpr int kBlockValues = 128;

struct PieceLayout {
  int bytes_at, pairs_at, size;

  // For a piece of `values` values. A short block takes the room of a whole one.
  TY_HD constexpr PieceLayout(Format format, int values)
      : bytes_at(kPieceValues / kBlockValues * (format == Format::kFp8 ? 4 : 8)),
        pairs_at(bytes_at + round_up(values, kBlockValues)),
        size(pairs_at + (format == Format::kFp8 ? 0 : round_up(values, kBlockValues) / 4)) {}
};

constexpr int compressed_bytes(Format format, int width) {
  const int rest = width % kPieceValues;
  return width / kPieceValues * PieceLayout(format, kPieceValues).size +
         (rest > 0 ? PieceLayout(format, rest).size : 0);
}

// A code is a sign bit over 9 bits of magnitude: 0 for zero, and 1 to 511 in equal ratios from the block's
// smallest magnitude above zero to its largest.
struct alignas(8) LogRange {
  float least;  // log₂ of code 1.
  float step;

  // From magnitude_bits. One tiny value would coarsen every step, so the range is at most 2²⁴, and smaller
  // magnitudes become zeros.
  TY_HD static LogRange of(std::uint32_t amin, std::uint32_t amax) {
    if (amax >= kInfinityBits) return {quiet_nan(), 0};
    if (amax == 0) return {0, 0};
    const float most = log2f(same_bits<float>(amax));
    const float least = fmaxf(log2f(same_bits<float>(amin)), most - 24);
    return {least, (most - least) / 510};
  }

  TY_HD float per_step() const { return step > 0 ? 1 / step : 0; }

  TY_HD std::uint32_t encode(float value, float per_step) const {
#ifdef __CUDA_ARCH__
    const float above = __log2f(fabsf(value)) - least;
#else
    const float above = log2f(fabsf(value)) - least;
#endif
    if (above < -1) return 0;
    const auto level = static_cast<std::uint32_t>(fminf(fmaxf(above * per_step + 1.5F, 1), 511));
    return level | same_bits<std::uint32_t>(value) >> 31 << 9;
  }

  TY_HD float decode(std::uint32_t code) const {
    const int level = static_cast<int>(code % 512);
    const float size = level == 0 ? 0 : exp2f(fmaf(static_cast<float>(level - 1), step, least));
    return code >= 512 ? -size : size;
  }
};

// A zero wraps round to the largest integer, so the minimum of these, plus one, is the smallest magnitude
// above zero.
TY_HD std::uint32_t amin_key(float value) { return magnitude_bits(value) - 1; }

namespace cpu {
void compress(Format format, const float* row, int width, std::byte* to);

// sums += the values
void add_compressed(Format format, const std::byte* from, int width, float* sums);
}  // namespace cpu

}  // namespace tokenyard
