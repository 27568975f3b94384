// How a problem's shape and expected rows choose among ways to run it. None of them changes the bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/common/problem.h"
#include "gemm/tma/tensor_map.h"
#include "tokenyard/limits.h"

namespace tokenyard::sm90 {

inline constexpr int kFewRows = 96;

// There is at least one group.
inline std::int64_t expected_rows(const Groups& groups, std::int64_t capacity) {
  return groups.expected_rows > 0 ? std::min(groups.expected_rows, kMaxRows)
                                  : capacity / groups.counts.shape[0];
}

inline std::int64_t expected_rows(const GemmProblem& problem) {
  return expected_rows(problem.groups, problem.rows.data.shape[0]);
}

inline bool has_many_rows(const GemmProblem& problem) { return expected_rows(problem) > kFewRows; }

// Passing through L2 briefly spares what is in there, but costs a few percent of memory's speed. That pays
// while the weights are not much larger than L2.
inline bool has_few_weights(const GemmProblem& problem) {
  const Tensor& w = problem.w.data;
  const std::int64_t in_use = std::min(w.shape[0], problem.rows.data.shape[0]) * (problem.up ? 2 : 1);
  return in_use * w.shape[1] * w.shape[2] * size_of(w.dtype) <= std::int64_t{128} << 20;
}

inline L2Promotion promotion_for(const GemmProblem& problem) {
  return has_few_weights(problem) && !has_many_rows(problem) ? L2Promotion::k128Bytes
                                                             : L2Promotion::k256Bytes;
}

// Tiles of unlike heights would leave some blocks behind, and so no longer sharing their operands in L2.
// Claiming them one by one prevents that, but clearing its counter takes a couple of microseconds.
inline bool worth_claiming(const GemmProblem& problem) {
  const double rows =
      static_cast<double>(std::min(expected_rows(problem) * problem.w.groups(), problem.rows.data.shape[0]));
  const double flops = rows * problem.w.n() * (problem.up ? 2 : 1) * problem.w.k();
  return has_many_rows(problem) && flops > (problem.w.format == Format::kFp8Block ? 2e11 : 6e10);
}

}  // namespace tokenyard::sm90
