// A stack of weight matrices in any format.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "core/checks.h"
#include "formats/decoding.h"
#include "gemm/common/launcher.h"
#include "tokenyard/layer.h"

namespace tokenyard {

// [groups, n, k]. It may be some of the rows of a larger stack, such as the gate's.
struct Weights : Values {
  Weights() = default;
  explicit Weights(Values whole) : Values(std::move(whole)) {}

  // kFp8Block keeps the larger stack's scales, and repacked weights its panels. There, row r is row first_row
  // + r × row_step.
  int first_row = 0;
  int row_step = 1;

  int groups() const { return static_cast<int>(data.shape[0]); }
  int n() const { return static_cast<int>(data.shape[1]); }
  int k() const { return static_cast<int>(width_of(*this)); }

  // For kFp8Block: how many rows come before the second block of scales.
  int rows_in_first_block() const { return ceil_div(128 - first_row % 128, row_step); }

  // `count` rows of each matrix: first, first + step, and so on.
  Weights rows(int first, int count, int step = 1) const;
};

// The same, as kernels take it.
struct WeightView {
  Format format = Format::kPlain;
  int first_row = 0;
  int row_step = 1;
  Planes planes;  // Of group 0.
  std::int64_t group_steps[kPlanes] = {};
  Matrix zero_points;  // Of group 0, if INT4 weights have them.
  std::int64_t zero_points_group_step = 0;

  WeightView() = default;
  explicit WeightView(const Weights& weights);

  TY_HD Row line(Plane plane, int group, int index) const {
    const Row first = planes.of[plane].row(index);
    return {first.data + group * group_steps[plane], first.step};
  }

  TY_HD DType scale_dtype() const { return planes.of[kScales].dtype; }

  // Null if there are no zero points, since every step is then 0.
  TY_HD Row zero_points_line(int group, int index) const {
    const Row first = zero_points.row(index);
    return {first.data + group * zero_points_group_step, first.step};
  }

  TY_HD ValueRow row(int group, int index) const {
    const int scale_row = format == Format::kFp8Block ? (first_row + index * row_step) >> 7 : index;
    return {format,
            planes.of[kData].dtype,
            line(kData, group, index),
            line(kScales, group, scale_row),
            scale_dtype(),
            zero_points_line(group, index)};
  }

  TY_HD float outer(int group, int index) const {
    return planes.of[kOuter] ? line(kOuter, group, index).at<float>(0) : 1.0F;
  }
};

// Checks `weights` for a GEMM with `rows`. Plain ones have the type of plain rows.
void check_weights(std::string_view name, const Values& weights, const Values& rows, Dim groups, Dim n,
                   Dim k);

// Weights that are repacked for FP8 rows take no others. `format` is the caller's.
void check_row_format(std::string_view name, const Values& weights, Format format);

// One kernel reads gate and up, so they must be stored alike. Each has passed check_weights.
void check_alike(const Values& gate, const Values& up);

// Those of a layer, which has their elements apart.
Weights weights_of(const Tensor& data, const Scaling& scaling);

// The weights by which rows of `format` are multiplied: kFp8 quantises plain ones to 128 × 128 blocks of FP8.
Weights weights_for(Format format, const Weights& weights, const Launcher& launcher);

// A view of a matrix as `groups` matrices of `rows` rows.
Tensor as_stack(const Tensor& matrix, std::int64_t groups, std::int64_t rows);

// A view of a stack with its last two dimensions swapped.
Tensor transposed(Tensor stack);

}  // namespace tokenyard
