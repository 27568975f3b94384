#include <algorithm>
#include <span>
#include <vector>

#include "core/cpu.h"
#include "formats/int4.h"
#include "formats/values.h"

namespace tokenyard::cpu {
namespace {

// Valid until this thread's next call.
std::span<const float> read(const QuantizeJob& job, std::int64_t row, int first, int count) {
  thread_local std::vector<float> values;
  values.resize(count);
  widen(job.x.row(row).from(first), job.x.dtype, count, values.data());
  return values;
}

std::uint32_t amax_of(std::span<const float> values) {
  std::uint32_t amax = 0;
  for (const float value : values) amax = std::max(amax, magnitude_bits(value));
  return amax;
}

void encode(const QuantizeJob& job, std::span<const float> values, float divisor, std::int64_t row,
            int first) {
  auto* data = reinterpret_cast<std::uint8_t*>(job.to.of[kData].row(row).data);
  if (!has_4_bits(job.format)) {
    for (std::size_t i = 0; i < values.size(); ++i) data[first + i] = E4m3::encode(values[i] / divisor);
    return;
  }
  for (std::size_t i = 0; i < values.size(); i += 2) {
    data[(first + i) / 2] = E2m1::encode(values[i] / divisor) | E2m1::encode(values[i + 1] / divisor) << 4;
  }
}

void quantize_tile(QuantizeJob job, const Tiles128::Span& span) {
  job.x.data += span.skipped;
  const int first = span.block * 128;
  const int count = std::min(128, job.width - first);
  std::uint32_t amax = 0;
  for (std::int64_t row = span.first_row; row < span.end_row; ++row)
    amax = std::max(amax, amax_of(read(job, row, first, count)));
  const BlockScale scale = block_scale(job.format, amax, job.round_scale, 1.0F);
  job.store_scale(span.scale_row, span.block, scale);
  for (std::int64_t row = span.first_row; row < span.end_row; ++row)
    encode(job, read(job, row, first, count), scale.divisor, row, first);
}

}  // namespace

void quantize_row(const QuantizeJob& job, std::int64_t from_row, std::int64_t row) {
  const auto values = read(job, from_row, 0, job.width);
  float outer = 1.0F;
  if (job.format == Format::kNvfp4) {
    outer = job.given_outer ? job.given_outer.real(from_row) : outer_scale_for(amax_of(values));
    job.to.of[kOuter].row(row).at<float>(0) = outer;
  }
  const int width = block_width(job.format);
  for (int first = 0; first < job.width; first += width) {
    const auto block = values.subspan(first, std::min(width, job.width - first));
    const BlockScale scale = block_scale(job.format, amax_of(block), job.round_scale, outer);
    job.store_scale(row, first / width, scale);
    encode(job, block, scale.divisor, row, first);
  }
}

void quantize(const QuantizeJob& job, const Tiles128& tiles, const Context& context) {
  if (job.format == Format::kFp8Block) {
    parallel_for(tiles.count(), threads(context),
                 [&](std::int64_t index) { quantize_tile(job, tiles.span(index)); });
  } else {
    for_each_row(tiles.rows, job.width, threads(context),
                 [&](std::int64_t row) { quantize_row(job, row, row); });
  }
}

void quantize(const Int4Job& job, const Context& context) {
  for_each_row(job.rows, job.width, threads(context), [&](std::int64_t row) {
    for (int block = 0; block < job.blocks(); ++block) job.quantize_block(row, block);
  });
}

}  // namespace tokenyard::cpu
