// Block-scaled number formats. A value is its element times its block's scale. The last block may be short.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "tokenyard/context.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

// For [n, k] values. Elements and scales of 8 bits or fewer are stored as uint8.
enum class Format : std::uint8_t {
  kPlain,     // No scales.
  kFp8,       // E4M3 [n, k], with float32 scales [n, ⌈k / 128⌉].
  kFp8Block,  // The same, with scales [⌈n / 128⌉, ⌈k / 128⌉].
  kMxfp8,     // E4M3 [n, k], with E8M0 scales [n, ⌈k / 32⌉].
  kMxfp4,     // E2M1 [n, k / 2], the even index in the low bits, with the same scales.
  kNvfp4,     // E2M1 likewise, with E4M3 scales [n, ⌈k / 16⌉], times a float32 outer scale [n].
  kLogfmt,    // 10-bit logarithmic. Only on the wire, in combine.
  kFp8Row,    // E4M3 [n, k], with float32 scales [n, 1]. Strides of 0 give a whole tensor one scale.

  // Only for weights. Unsigned 4-bit integers [n, k / 2], the even index in the low bits. Each block of 32,
  // 64 or 128 has a bfloat16 or float16 scale and a uint8 zero point, both [n, blocks]. A value is (element -
  // zero point) × scale. Zero points go from 0 to 16, and are all 8 if there are none.
  kInt4G32,
  kInt4G64,
  kInt4G128,
};

std::string to_string(Format format);

// How repack() has laid out 4-bit weights. Their `data`, `scales` and `zero_points` then only give shapes.
enum class Repacking : std::uint8_t { kNone, kFor16BitRows, kForFp8Rows, kForFp8Blocks };

// A matrix in any format. A plain tensor converts to one.
struct Values {
  Values() = default;
  Values(Tensor plain) : data(std::move(plain)) {}
  Values(Format in, Tensor elements, Tensor block_scales, Tensor outer = {}, Tensor zeros = {})
      : format(in),
        data(std::move(elements)),
        scales(std::move(block_scales)),
        outer_scale(std::move(outer)),
        zero_points(std::move(zeros)) {}

  Format format = Format::kPlain;
  Tensor data;
  Tensor scales;
  Tensor outer_scale;
  Tensor zero_points;
  Repacking repacking = Repacking::kNone;
};

struct QuantizeOptions {
  bool round_scale = false;           // Round float32 scales up to powers of two.
  std::optional<Tensor> outer_scale;  // kNvfp4: float32 [n], in place of each row's own.

  // kFp8Block: x is a stack of matrices of this many rows, and no block spans two of them.
  std::optional<std::int64_t> matrix_rows;

  bool zero_points = false;  // INT4: fit each block's own range, rather than one that is symmetric about 0.
};

// `x` is [n, k]. A block that holds a NaN or an infinity gets a NaN scale. INT4's scales are float16 if `x`
// is, and otherwise bfloat16.
Values quantize(const Tensor& x, Format format, const QuantizeOptions& options = {},
                const Context& context = {});

}  // namespace tokenyard
