// The rows that enter and leave a GEMM: their checks, their formats, and passes from one format to
// another.
#pragma once

#include <cstdint>

#include "formats/decoding.h"
#include "gemm/common/launcher.h"
#include "gemm/common/spans.h"
#include "tokenyard/context.h"

namespace tokenyard {

void check_rows(const Values& rows, const Context& context);
void check_rows(const Values& rows, const Groups& groups, const Context& context);
void check_groups(const Groups& groups, Device device, std::int64_t capacity);

// The parts of those that need no device and read no memory.
void check_row_shapes(const Values& rows);
void check_group_shapes(const Groups& groups, Device device);

// After check_groups. The CPU throws if two groups share a row, and a GPU leaves that to check().
void check_disjoint(const Groups& groups, std::int64_t capacity, const Context& context);

// The type of a result: that of plain rows, or else that of `out`, or else bfloat16.
DType result_type(const Values& rows, const std::optional<Tensor>& out);

// The type of values between two GEMMs of `dtype`. The CPU multiplies in float32, so it can spare them
// float16's narrow range.
inline DType intermediate_type(DType dtype, Device device) {
  return dtype == DType::kFloat16 && !device.is_cuda() ? DType::kFloat32 : dtype;
}

// The only rows that weights so repacked take, or kPlain if they take any.
inline Format needed_row_format(Repacking repacking) {
  if (repacking == Repacking::kForFp8Rows) return Format::kFp8Row;
  return repacking == Repacking::kForFp8Blocks ? Format::kFp8 : Format::kPlain;
}

// The format in which rows enter a GEMM with `weights`, if the caller asked for `asked`. kPlain takes them as
// they are.
inline Format gemm_row_format(Format asked, const Values& weights) {
  if (asked != Format::kPlain) return asked;
  if (weights.format == Format::kFp8Block) return Format::kFp8;
  return weights.format == Format::kFp8Row ? Format::kFp8Row : needed_row_format(weights.repacking);
}

// Scratch rows of `format`, or of `dtype` if that is plain. Each is padded to a multiple of 16 bytes.
Values scratch_rows(Format format, DType dtype, std::int64_t capacity, std::int64_t width, Device device,
                    const Context& context);

// Copies the groups' rows, and touches no others. At least one of the two is plain.
void convert_rows(const Values& from, const Values& to, const Spans& groups, const Context& context);

// `rows` in `format`, unless that is kPlain.
Values rows_in(Format format, const Values& rows, const Spans& groups, const Launcher& launcher);

// `rows`, widened to `dtype` if they are quantised.
Tensor plain_rows(const Values& rows, DType dtype, const Spans& groups, const Launcher& launcher);

namespace cpu {
void convert_rows(const Values& from, const Values& to, const Spans& groups, const Context& context);
}
namespace gpu {
// `after_primary` says that it runs between two GEMMs of a GemmChain, so the second may start early.
void convert_rows(const Values& from, const Values& to, const Spans& groups, const Context& context,
                  bool after_primary = false);
void check_disjoint(const Groups& groups, std::int64_t capacity, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
