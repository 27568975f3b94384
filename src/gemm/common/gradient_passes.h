// What a backward pass does between its GEMMs. Each pass touches only the groups' rows, and sums in a
// fixed order.
#pragma once

#include <cstdint>
#include <memory>

#include "gemm/common/derivative.h"
#include "gemm/common/weights.h"

namespace tokenyard {

// dots[r] = Σ parts[r] + a[r] · b[r], and then a[r] ×= scales[r]. Any of them may be absent.
struct RowDots {
  int width = 0;  // Of a and b.
  int part_count = 0;
  bool b_by_group = false;  // Whether b has one row for each group.
  Matrix a, b, parts, scales, dots;
};

// FP8 weight gradients scale each column in blocks of this many of a group's rows.
inline constexpr int kColumnBlock = 128;

class GradientPasses {
 public:
  virtual ~GradientPasses() = default;

  virtual void differentiate(const Matrix& grad, const Derivative& derivative) = 0;
  virtual void dot_rows(const RowDots& job) = 0;

  // sums[g] = Σ weights[r] × rows[r] over the rows r of group g. The weights are optional.
  virtual void sum_groups(const Matrix& rows, const Matrix& weights, int width, const Matrix& sums) = 0;

  // to += from. Both come from scratch_rows, or are results, and have one type.
  virtual void add_rows(const Matrix& from, int width, const Matrix& to) = 0;

  // Rounds to FP8 and back. The scales are powers of two, so that `to`, of the same type, holds them exactly.
  virtual void round_columns(const Matrix& from, int width, const Matrix& to) = 0;

  // Only for the groups that have rows. `to` has a row for each row of each matrix, padded to 16 bytes.
  virtual void widen_weights(const Weights& from, const Matrix& to) = 0;

  // This one touches all other rows.
  virtual void clear_unused(const Matrix& rows, int width) = 0;
};

std::unique_ptr<GradientPasses> make_passes(const Groups& groups, std::int64_t capacity,
                                            const Context& context);

namespace cpu {
std::unique_ptr<GradientPasses> make_passes(const Groups& groups, std::int64_t capacity,
                                            const Context& context);
}
namespace gpu {
std::unique_ptr<GradientPasses> make_passes(const Groups& groups, std::int64_t capacity,
                                            const Context& context);
}

}  // namespace tokenyard
