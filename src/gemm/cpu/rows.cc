#include "gemm/common/rows.h"

#include <vector>

#include "core/cpu.h"
#include "formats/values.h"

namespace tokenyard::cpu {

void convert_rows(const Values& from, const Values& to, const Spans& groups, const Context& context) {
  const ValueMatrix source(from);
  const QuantizeJob job{to.format,         false, static_cast<int>(width_of(from)),
                        Matrix(from.data), {},    Planes(to)};
  const Matrix& plain = job.to.of[kData];
  const SpanList list(groups, to.data.shape[0]);
  for (int entry = 0; entry < list.size(); ++entry) {
    const RowSpan span = list.span(entry);
    for_each_row(span.count, job.width, threads(context), [&](std::int64_t index) {
      const std::int64_t row = span.start + index;
      if (to.format != Format::kPlain) return quantize_row(job, row, row);
      thread_local std::vector<float> values;
      values.resize(job.width);
      dequantize(list.row_of(source, list.group(entry), row), source.outer(row), 0, job.width, values.data());
      narrow(values.data(), job.width, plain.dtype, plain.row(row));
    });
  }
}

}  // namespace tokenyard::cpu
