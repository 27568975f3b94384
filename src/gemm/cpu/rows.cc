#include "gemm/rows.h"

#include <vector>

#include "core/cpu.h"
#include "formats/values.h"

namespace tokenyard::cpu {

void convert_rows(const Values& from, const Values& to, const Groups& groups, const Context& context) {
  const ValueMatrix source(from);
  const QuantizeJob job{to.format,         false, static_cast<int>(width_of(from)),
                        Matrix(from.data), {},    Planes(to)};
  const Matrix& plain = job.to.of[kData];
  for (int group = 0; group < groups.counts.shape[0]; ++group) {
    const std::int64_t start = Matrix(groups.starts).integer(group);
    for_each_row(Matrix(groups.counts).integer(group), job.width, threads(context), [&](std::int64_t index) {
      const std::int64_t row = start + index;
      if (to.format != Format::kPlain) return quantize_row(job, row, row);
      thread_local std::vector<float> values;
      values.resize(job.width);
      dequantize(source.row(row), source.outer(row), 0, job.width, values.data());
      narrow(values.data(), job.width, plain.dtype, plain.row(row));
    });
  }
}

}  // namespace tokenyard::cpu
