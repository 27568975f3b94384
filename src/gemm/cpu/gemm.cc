// The grouped GEMM on the CPU. Each task is one block of the output, computed in float32 by one thread, and
// the blocks depend on the shape and the counts alone. So the bits do not depend on the number of threads.
#include <algorithm>
#include <climits>
#include <vector>

#include "core/cpu.h"
#include "gemm/activate.h"
#include "gemm/cpu/blas.h"
#include "gemm/problem.h"

namespace tokenyard::cpu {
namespace {

constexpr int kMostRows = 1024;
constexpr int kMostDepth = 8192;  // Of k, at a time. With kMostRows, it bounds a thread's scratch memory.

struct Task {
  int group;
  std::int64_t first_row;
  int rows;
  int first_column;
  int columns;
};

std::vector<Task> make_tasks(const GemmProblem& problem) {
  const Matrix starts(problem.groups.starts);
  const Matrix counts(problem.groups.counts);
  const int n = static_cast<int>(problem.w.shape[1]);
  std::vector<Task> tasks;
  for (int group = 0; group < problem.w.shape[0]; ++group) {
    const std::int64_t count = counts.integer(group);
    if (count == 0) continue;
    const std::int64_t height = ceil_div(count, ceil_div<std::int64_t>(count, kMostRows));
    const int width = round_up(ceil_div(n, ceil_div(n, count <= 32 ? 256 : 1024)), 16);
    for (std::int64_t row = 0; row < count; row += height) {
      for (int column = 0; column < n; column += width) {
        tasks.push_back({group, starts.integer(group) + row, static_cast<int>(std::min(height, count - row)),
                         column, std::min(width, n - column)});
      }
    }
  }
  return tasks;
}

// `lines` rows of `matrix` as floats: where they are if they can be, or else widened into `scratch`.
Panel panel(const Matrix& matrix, std::int64_t first_line, int lines, int first_column, int columns,
            std::vector<float>& scratch) {
  const std::int64_t stride = matrix.row_step / 4;
  if (matrix.dtype == DType::kFloat32 && matrix.column_step == 4 && stride >= columns && stride <= INT_MAX) {
    return {&matrix.row(first_line).at<float>(first_column), static_cast<int>(stride)};
  }
  scratch.resize(std::max(scratch.size(), static_cast<std::size_t>(lines) * columns));
  for (std::int64_t line = 0; line < lines; ++line) {
    widen(matrix.row(first_line + line).from(first_column), matrix.dtype, columns, &scratch[line * columns]);
  }
  return {scratch.data(), columns};
}

Matrix weights_of(const Tensor& w, int group, bool transposed) {
  Tensor one = w.slice(0, group, 1);
  one.ndim = 2;
  one.strides = {w.strides[transposed ? 2 : 1], w.strides[transposed ? 1 : 2]};
  return Matrix(one);
}

// With few rows the weights are the traffic, and go in panels small enough to stay in cache between uses.
void add_product(const Task& task, Panel rows, const Tensor& w, int first_k, int depth, float* sums) {
  thread_local std::vector<float> scratch;
  const bool transposed = w.strides[1] < w.strides[2];
  const Matrix weights = weights_of(w, task.group, transposed);
  const int lines = transposed ? depth : task.columns;
  const int length = transposed ? task.columns : depth;
  const int step = task.rows > kFewRows ? std::max(64, 2 * task.rows) : round_up(ceil_div(8192, length), 4);
  for (int first = 0; first < lines; first += step) {
    const int taken = std::min(step, lines - first);
    if (transposed) {
      Panel part = panel(weights, first_k + first, taken, task.first_column, length, scratch);
      part.transposed = true;
      multiply_add({rows.data + first, rows.stride}, part, task.rows, length, taken, sums, task.columns);
    } else {
      const Panel part = panel(weights, task.first_column + first, taken, first_k, length, scratch);
      multiply_add(rows, part, task.rows, taken, length, sums + first, task.columns);
    }
  }
}

void start_sums(const Task& task, const std::optional<Tensor>& bias, std::vector<float>& sums) {
  sums.assign(static_cast<std::size_t>(task.rows) * task.columns, 0.0F);
  if (!bias) return;
  for (std::int64_t row = 0; row < task.rows; ++row) {
    widen(Matrix(*bias).row(task.group).from(task.first_column), bias->dtype, task.columns,
          &sums[row * task.columns]);
  }
}

void apply(const Activation& activation, std::vector<float>& gate, const std::vector<float>& up) {
  const auto body = [&](auto kind) {
    for (std::size_t i = 0; i < gate.size(); ++i) gate[i] = activate<kind()>(activation, gate[i], up[i]);
  };
  activation.gated() ? with_kind<true>(activation.kind, body) : with_kind<false>(activation.kind, body);
}

void run_task(const GemmProblem& problem, const Task& task) {
  thread_local std::vector<float> sums, up_sums, scratch;
  start_sums(task, problem.bias, sums);
  if (problem.up) start_sums(task, problem.up_bias, up_sums);
  const int k = static_cast<int>(problem.rows.shape[1]);
  for (int first_k = 0; first_k < k; first_k += kMostDepth) {
    const int depth = std::min(kMostDepth, k - first_k);
    const Panel rows = panel(Matrix(problem.rows), task.first_row, task.rows, first_k, depth, scratch);
    add_product(task, rows, problem.w, first_k, depth, sums.data());
    if (problem.up) add_product(task, rows, *problem.up, first_k, depth, up_sums.data());
  }
  if (problem.activation) apply(*problem.activation, sums, problem.up ? up_sums : sums);

  const Matrix row_weights(problem.row_weights);
  for (std::int64_t row = 0; row < task.rows; ++row) {
    float* values = &sums[row * task.columns];
    if (row_weights) {
      const float weight = row_weights.real(task.first_row + row);
      std::transform(values, values + task.columns, values, [=](float value) { return value * weight; });
    }
    narrow(values, task.columns, problem.out.dtype,
           Matrix(problem.out).row(task.first_row + row).from(task.first_column));
  }
}

}  // namespace

void run(const GemmProblem& problem, const Context& context) {
  const std::vector<Task> tasks = make_tasks(problem);
  parallel_for(std::ssize(tasks), std::min(threads(context), kMostThreads),
               [&](std::int64_t index) { run_task(problem, tasks[index]); });
}

}  // namespace tokenyard::cpu
