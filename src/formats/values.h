// Checks and allocates matrices in any format, and quantises on either back end.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/checks.h"
#include "formats/decoding.h"

namespace tokenyard {

// Whether rows of `width` values, called `name`, can be in `format`, one row at a time.
void require_row_format(Format format, std::string_view name, std::int64_t width);
void require_weight_format(Format format, std::string_view name);
void require_round_scale(Format format, bool round_scale);

// Quantised values of [rows, width].
void require_quantized(std::string_view name, const Values& values, Device device, Dim rows,
                       std::int64_t width);

// With `column_scales`, each block's scales are contiguous down the rows, and start on 16 bytes.
Values allocate_values(Format format, const RowShape& shape, std::int64_t rows, bool column_scales,
                       Device device, const Context& context);

// kFp8Block for `tiles`, with each row padded to a multiple of `row_align` elements.
Values allocate_blocks(const Tiles128& tiles, int row_align, Device device, const Context& context);

void run_quantize(const QuantizeJob& job, const Tiles128& tiles, Device device, const Context& context);

namespace cpu {
// `count` values of a row, from column `first` on.
void dequantize(const ValueRow& row, float outer, int first, int count, float* to);
void quantize_row(const QuantizeJob& job, std::int64_t from_row, std::int64_t row);
void quantize(const QuantizeJob& job, const Tiles128& tiles, const Context& context);
}  // namespace cpu

namespace gpu {
void quantize(const QuantizeJob& job, const Tiles128& tiles, Device device, const Context& context);
}

}  // namespace tokenyard
