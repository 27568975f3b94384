// The grouped GEMM on the CPU. Each task is one block of the output, computed in float32 by one thread, and
// the blocks depend on the shape and the counts alone. So the bits do not depend on the number of threads.
#include <algorithm>
#include <climits>
#include <vector>

#include "core/cpu.h"
#include "formats/values.h"
#include "gemm/common/activate.h"
#include "gemm/common/layout.h"
#include "gemm/common/problem.h"
#include "gemm/cpu/blas.h"

namespace tokenyard::cpu {
namespace {

constexpr int kMaxTaskRows = 1024;
constexpr int kMaxTaskK = 8192;  // Of k, at a time. With kMaxTaskRows, it bounds a thread's scratch memory.

struct Task {
  int group;
  std::int64_t first_row;
  int rows;
  int first_column;
  int columns;
};

std::vector<Task> make_tasks(const GemmProblem& problem, const SpanList& list) {
  const int n = problem.w.n();
  std::vector<Task> tasks;
  for (int entry = 0; entry < list.size(); ++entry) {
    const RowSpan span = list.span(entry);
    const std::int64_t count = span.count;
    if (count == 0) continue;
    const std::int64_t height = ceil_div(count, ceil_div<std::int64_t>(count, kMaxTaskRows));
    const int width = round_up(ceil_div(n, ceil_div(n, count <= 32 ? 256 : 1024)), 16);
    for (std::int64_t row = 0; row < count; row += height) {
      for (int column = 0; column < n; column += width) {
        tasks.push_back({list.group(entry), span.start + row, static_cast<int>(std::min(height, count - row)),
                         column, std::min(width, n - column)});
      }
    }
  }
  return tasks;
}

// Lines of `matrix`, if they are contiguous float32 already.
std::optional<Panel> in_place(const Matrix& matrix, std::int64_t first_line, int first_column, int columns) {
  const std::int64_t stride = matrix.row_step / 4;
  if (matrix.dtype != DType::kFloat32 || matrix.column_step != 4 || stride < columns || stride > INT_MAX)
    return {};
  return Panel{&matrix.row(first_line).at<float>(first_column), static_cast<int>(stride)};
}

// `lines` rows of `data` as floats: where they are if they can be, or else widened into `scratch`. If they
// are quantised, `source(line)` gives a row with its scales, and its outer scale.
template <class Source>
Panel panel(const Matrix& data, Source source, std::int64_t first_line, int lines, int first_column,
            int columns, std::vector<float>& scratch) {
  if (const auto floats = in_place(data, first_line, first_column, columns)) return *floats;
  scratch.resize(std::max(scratch.size(), static_cast<std::size_t>(lines) * columns));
  for (std::int64_t line = 0; line < lines; ++line) {
    if (data.dtype != DType::kUInt8) {
      widen(data.row(first_line + line).from(first_column), data.dtype, columns, &scratch[line * columns]);
    } else {
      const auto [row, outer] = source(first_line + line);
      dequantize(row, outer, first_column, columns, &scratch[line * columns]);
    }
  }
  return {scratch.data(), columns};
}

// With few rows the weights are the traffic, and go in panels small enough to stay in cache between uses.
void accumulate_gemm(const Task& task, Panel rows, const Weights& w, int first_k, int k_count, float* acc) {
  thread_local std::vector<float> scratch;
  const bool transposed = w.format == Format::kPlain && w.data.strides[1] < w.data.strides[2];
  WeightView view(w);
  Matrix& data = view.planes.of[kData];
  if (transposed) std::swap(data.row_step, data.column_step);
  Matrix weights = data;
  weights.data = view.line(kData, task.group, 0).data;
  const auto source = [&](std::int64_t line) {
    return std::pair(view.row(task.group, static_cast<int>(line)),
                     view.outer(task.group, static_cast<int>(line)));
  };
  const int lines = transposed ? k_count : task.columns;
  const int length = transposed ? task.columns : k_count;
  const int step = task.rows > kFewRows ? std::max(64, 2 * task.rows) : round_up(ceil_div(8192, length), 4);
  for (int first = 0; first < lines; first += step) {
    const int taken = std::min(step, lines - first);
    if (transposed) {
      Panel part = panel(weights, source, first_k + first, taken, task.first_column, length, scratch);
      part.transposed = true;
      multiply_add({rows.data + first, rows.stride}, part, task.rows, length, taken, acc, task.columns);
    } else {
      const Panel part = panel(weights, source, task.first_column + first, taken, first_k, length, scratch);
      multiply_add(rows, part, task.rows, taken, length, acc + first, task.columns);
    }
  }
}

void start_acc(const Task& task, const std::optional<Tensor>& bias, std::vector<float>& acc) {
  acc.assign(static_cast<std::size_t>(task.rows) * task.columns, 0.0F);
  if (!bias) return;
  for (std::int64_t row = 0; row < task.rows; ++row) {
    widen(Matrix(*bias).row(task.group).from(task.first_column), bias->dtype, task.columns,
          &acc[row * task.columns]);
  }
}

void apply(const Activation& activation, std::vector<float>& gate, const std::vector<float>& up) {
  const auto body = [&](auto function) { std::ranges::transform(gate, up, gate.begin(), function); };
  activation.gated() ? with_activation<true>(activation, body) : with_activation<false>(activation, body);
}

void weigh_rows(const GemmProblem& problem, const Task& task, std::vector<float>& acc) {
  const Matrix row_weights(problem.row_weights);
  for (std::int64_t row = 0; row < task.rows; ++row) {
    float* values = &acc[row * task.columns];
    const float weight = row_weights.real(task.first_row + row);
    std::transform(values, values + task.columns, values, [=](float value) { return value * weight; });
  }
}

void store(const Task& task, const std::vector<float>& acc, const Matrix& out) {
  for (std::int64_t row = 0; row < task.rows; ++row)
    narrow(&acc[row * task.columns], task.columns, out.dtype,
           out.row(task.first_row + row).from(task.first_column));
}

void run_task(const GemmProblem& problem, const SpanList& list, const Task& task) {
  thread_local std::vector<float> acc, up_acc, scratch;
  start_acc(task, problem.bias, acc);
  if (problem.row_weights && problem.weigh_bias_only) weigh_rows(problem, task, acc);
  if (problem.up) start_acc(task, problem.up_bias, up_acc);
  const ValueMatrix all(problem.rows);
  const auto source = [&](std::int64_t row) {
    return std::pair(list.row_of(all, task.group, row), all.outer(row));
  };
  const int k = problem.w.k();
  for (int first_k = 0; first_k < k; first_k += kMaxTaskK) {
    const int k_count = std::min(kMaxTaskK, k - first_k);
    const Panel rows =
        panel(all.planes.of[kData], source, task.first_row, task.rows, first_k, k_count, scratch);
    accumulate_gemm(task, rows, problem.w, first_k, k_count, acc.data());
    if (problem.up) accumulate_gemm(task, rows, *problem.up, first_k, k_count, up_acc.data());
  }
  if (problem.saved_gate) store(task, acc, Matrix(problem.saved_gate));
  if (problem.saved_up) store(task, up_acc, Matrix(problem.saved_up));
  if (problem.activation) apply(*problem.activation, acc, problem.up ? up_acc : acc);
  if (problem.row_weights && !problem.weigh_bias_only) weigh_rows(problem, task, acc);
  store(task, acc, Matrix(problem.out.data));
}

}  // namespace

void run(const GemmProblem& problem, const Context& context) {
  const SpanList list(problem.groups, problem.rows.data.shape[0]);
  const std::vector<Task> tasks = make_tasks(problem, list);
  parallel_for(std::ssize(tasks), std::min(threads(context), kMaxThreads),
               [&](std::int64_t index) { run_task(problem, list, tasks[index]); });
  zero_padding(problem, context);
}

}  // namespace tokenyard::cpu
