// The weight gradient on the CPU. One thread sums a block of the result over all its group's rows, so the
// bits do not depend on the number of threads.
#include "gemm/common/wgrad.h"

#include <algorithm>
#include <vector>

#include "core/cpu.h"
#include "gemm/cpu/blas.h"

namespace tokenyard::cpu {
namespace {

constexpr int kSide = 512;   // Of a block.
constexpr int kTileK = 256;  // Rows at a time.

struct Columns {
  int first;
  int count;
};

Panel widened(const Matrix& matrix, std::int64_t first_row, int rows, Columns columns,
              std::vector<float>& to) {
  to.resize(std::size_t{kTileK} * kSide);
  for (std::int64_t row = 0; row < rows; ++row)
    widen(matrix.row(first_row + row).from(columns.first), matrix.dtype, columns.count,
          &to[row * columns.count]);
  return {to.data(), columns.count};
}

void run_block(const WgradProblem& problem, std::int64_t group, Columns down, Columns across) {
  thread_local std::vector<float> acc, left, right;
  const std::int64_t start = Matrix(problem.groups.starts).integer(group);
  const std::int64_t count = Matrix(problem.groups.counts).integer(group);
  if (count == 0 && problem.accumulate) return;
  acc.assign(static_cast<std::size_t>(down.count) * across.count, 0.0F);
  for (std::int64_t done = 0; done < count; done += kTileK) {
    const int rows = static_cast<int>(std::min<std::int64_t>(kTileK, count - done));
    multiply_add_columns(widened(Matrix(problem.left), start + done, rows, down, left),
                         widened(Matrix(problem.right), start + done, rows, across, right), down.count,
                         across.count, rows, acc.data(), across.count);
  }
  const Matrix out = matrix_of(problem.out, group);
  for (std::int64_t line = 0; line < down.count; ++line) {
    const Row to = out.row(down.first + line).from(across.first);
    float* values = &acc[line * across.count];
    if (problem.accumulate) accumulate(to, out.dtype, across.count, 1.0F, values);
    narrow(values, across.count, out.dtype, to);
  }
}

}  // namespace

void run(const WgradProblem& problem, const Context& context) {
  const auto& shape = problem.out.shape;
  const auto down = ceil_div<std::int64_t>(shape[1], kSide);
  const auto across = ceil_div<std::int64_t>(shape[2], kSide);
  const auto columns = [](std::int64_t block, std::int64_t size) {
    return Columns{static_cast<int>(block * kSide),
                   static_cast<int>(std::min<std::int64_t>(kSide, size - block * kSide))};
  };
  parallel_for(shape[0] * down * across, std::min(threads(context), kMaxThreads), [&](std::int64_t index) {
    run_block(problem, index / (down * across), columns(index / across % down, shape[1]),
              columns(index % across, shape[2]));
  });
}

}  // namespace tokenyard::cpu
