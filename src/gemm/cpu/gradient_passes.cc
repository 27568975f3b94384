#include "gemm/common/gradient_passes.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/cpu.h"
#include "formats/values.h"

namespace tokenyard::cpu {
namespace {

using Floats = std::vector<float>;

void read(const Matrix& matrix, std::int64_t row, int width, Floats& to) {
  to.resize(width);
  widen(matrix.row(row), matrix.dtype, width, to.data());
}

void write(const Floats& from, const Matrix& matrix, std::int64_t row) {
  if (matrix) narrow(from.data(), std::ssize(from), matrix.dtype, matrix.row(row));
}

void differentiate_row(const Matrix& grads, const Derivative& job, std::int64_t row) {
  thread_local Floats values, gate, up;
  read(grads, row, job.width, values);
  read(job.gate, row, job.width, gate);
  read(job.up ? job.up : job.gate, row, job.width, up);
  const float weight = job.weight_of(row);
  for (int first = 0; first < job.width; first += kDotColumns) {
    float dot = 0;
    for (int i = first; i < std::min(first + kDotColumns, job.width); ++i) {
      const Partials partials = partials_of(job.activation, gate[i], up[i]);
      dot += values[i] * partials.value;
      gate[i] = weight * values[i] * partials.by_gate;
      up[i] = weight * values[i] * partials.by_up;
      values[i] = weight * partials.value;
    }
    if (job.dots) job.dots.row(row).at<float>(first / kDotColumns) = dot;
  }
  write(gate, job.d_gate, row);
  write(up, job.d_up, row);
  write(values, job.intermediate, row);
}

void dot_row(const RowDots& job, int group, std::int64_t row) {
  thread_local Floats a, b;
  double dot = 0;
  for (int part = 0; part < job.part_count; ++part) dot += job.parts.real(row, part);
  if (job.a) read(job.a, row, job.width, a);
  if (job.b) {
    read(job.b, job.b_by_group ? group : row, job.width, b);
    dot = std::transform_reduce(a.begin(), a.end(), b.begin(), dot);
  }
  if (job.dots) job.dots.row(row).at<float>(0) = static_cast<float>(dot);
  if (!job.scales) return;
  std::ranges::transform(a, a.begin(), [scale = job.scales.real(row)](float value) { return value * scale; });
  write(a, job.a, row);
}

void round_block(const Matrix& from, int width, std::int64_t first, std::int64_t end, const Matrix& to) {
  Floats values;
  std::vector<std::uint32_t> amaxes(width);
  for (std::int64_t row = first; row < end; ++row) {
    read(from, row, width, values);
    for (int i = 0; i < width; ++i) amaxes[i] = std::max(amaxes[i], magnitude_bits(values[i]));
  }
  Floats scales(width);
  for (int i = 0; i < width; ++i) scales[i] = block_scale(Format::kFp8, amaxes[i], true, 1.0F).divisor;
  for (std::int64_t row = first; row < end; ++row) {
    read(from, row, width, values);
    for (int i = 0; i < width; ++i) values[i] = E4m3::decode(E4m3::encode(values[i] / scales[i])) * scales[i];
    write(values, to, row);
  }
}

class HostPasses final : public GradientPasses {
 public:
  HostPasses(const Groups& groups, std::int64_t capacity, const Context& context)
      : starts_(groups.starts),
        counts_(groups.counts),
        groups_(static_cast<int>(groups.counts.shape[0])),
        capacity_(capacity),
        threads_(threads(context)) {}

  void differentiate(const Matrix& grad, const Derivative& derivative) override {
    for_rows(derivative.width,
             [&](int /*group*/, std::int64_t row) { differentiate_row(grad, derivative, row); });
  }

  void dot_rows(const RowDots& job) override {
    for_rows(job.width + job.part_count, [&](int group, std::int64_t row) { dot_row(job, group, row); });
  }

  void sum_groups(const Matrix& rows, const Matrix& weights, int width, const Matrix& sums) override {
    parallel_for(groups_, threads_, [&](std::int64_t group) {
      Floats total(width);
      for (std::int64_t row = starts_.integer(group); row < end_of(group); ++row)
        accumulate(rows.row(row), rows.dtype, width, weights ? weights.real(row) : 1.0F, total.data());
      write(total, sums, group);
    });
  }

  void add_rows(const Matrix& from, int width, const Matrix& to) override {
    for_rows(width, [&](int /*group*/, std::int64_t row) {
      thread_local Floats total;
      read(to, row, width, total);
      accumulate(from.row(row), from.dtype, width, 1.0F, total.data());
      write(total, to, row);
    });
  }

  void round_columns(const Matrix& from, int width, const Matrix& to) override {
    parallel_for(groups_, threads_, [&](std::int64_t group) {
      for (std::int64_t row = starts_.integer(group); row < end_of(group); row += kColumnBlock)
        round_block(from, width, row, std::min(row + kColumnBlock, end_of(group)), to);
    });
  }

  void widen_weights(const Weights& from, const Matrix& to) override {
    const WeightView view(from);
    for (int group = 0; group < groups_; ++group) {
      for_each_row(counts_.integer(group) > 0 ? from.n() : 0, from.k(), threads_, [&](int row) {
        thread_local Floats values;
        values.resize(from.k());
        dequantize(view.row(group, row), view.outer(group, row), 0, from.k(), values.data());
        write(values, to, std::int64_t{group} * from.n() + row);
      });
    }
  }

  void clear_unused(const Matrix& rows, int width) override {
    std::vector<bool> used(capacity_);
    for (int group = 0; group < groups_; ++group) {
      for (std::int64_t row = starts_.integer(group); row < end_of(group); ++row) used[row] = true;
    }
    const Floats zeros(width);
    for_each_row(capacity_, width, threads_, [&](std::int64_t row) {
      if (!used[row]) write(zeros, rows, row);
    });
  }

 private:
  std::int64_t end_of(std::int64_t group) const { return starts_.integer(group) + counts_.integer(group); }

  // Calls body(group, row).
  template <class Body>
  void for_rows(int width, const Body& body) const {
    for (int group = 0; group < groups_; ++group) {
      const std::int64_t start = starts_.integer(group);
      for_each_row(counts_.integer(group), width, threads_,
                   [&](std::int64_t index) { body(group, start + index); });
    }
  }

  Matrix starts_, counts_;
  int groups_;
  std::int64_t capacity_;
  int threads_;
};

}  // namespace

std::unique_ptr<GradientPasses> make_passes(const Groups& groups, std::int64_t capacity,
                                            const Context& context) {
  return std::make_unique<HostPasses>(groups, capacity, context);
}

}  // namespace tokenyard::cpu
