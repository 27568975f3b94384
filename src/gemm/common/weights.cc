#include "gemm/common/weights.h"

#include "formats/values.h"
#include "gemm/common/rows.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

void check_zero_points(std::string_view name, const Values& weights, std::initializer_list<Dim> dims) {
  if (weights.zero_points.ndim == 0) return;
  if (!is_int4(weights.format))
    throw ValueError(
        text(name, " has zero_points, but is ", to_string(weights.format), ", and only INT4 has them."));
  require_tensor(text(name, ".zero_points"), weights.zero_points, weights.data.device, dims);
  require_dtype(text(name, ".zero_points"), weights.zero_points, {DType::kUInt8});
}

}  // namespace

Tensor as_stack(const Tensor& matrix, std::int64_t groups, std::int64_t rows) {
  Tensor stack = matrix;
  stack.ndim = 3;
  stack.shape = {groups, rows, matrix.shape[1]};
  stack.strides = {rows * matrix.strides[0], matrix.strides[0], matrix.strides[1]};
  return stack;
}

Weights Weights::rows(int first, int count, int step) const {
  Weights some = *this;
  some.data = data.slice(1, first, count, step);
  some.first_row += first * row_step;
  some.row_step *= step;
  if (format != Format::kPlain && format != Format::kFp8Block) {
    some.scales = scales.slice(1, first, count, step);
    if (outer_scale.ndim != 0) some.outer_scale = outer_scale.slice(1, first, count, step);
    if (zero_points.ndim != 0) some.zero_points = zero_points.slice(1, first, count, step);
  }
  return some;
}

WeightView::WeightView(const Weights& weights)
    : format(weights.format), first_row(weights.first_row), row_step(weights.row_step) {
  int plane = 0;
  for (const Tensor* stack : {&weights.data, &weights.scales, &weights.outer_scale}) {
    if (stack->ndim != 0) planes.of[plane] = matrix_of(*stack, 0);
    group_steps[plane++] = stack->strides[0] * size_of(stack->dtype);
  }
  if (weights.zero_points.ndim == 0) return;
  zero_points = matrix_of(weights.zero_points, 0);
  zero_points_group_step = weights.zero_points.strides[0];
}

void check_weights(std::string_view name, const Values& weights, const Values& rows, Dim groups, Dim n,
                   Dim k) {
  const Device device = rows.data.device;
  if (weights.format == Format::kPlain) {
    require_tensor(name, weights.data, device, {groups, n, k});
    if (rows.format == Format::kPlain) return require_dtype(name, weights.data, {rows.data.dtype});
    return require_values(name, weights.data);
  }
  require_weight_format(weights.format, name);
  Tensor values = weights.data;
  if (has_4_bits(weights.format)) values.shape[2] *= 2;
  require_tensor(name, values, device, {groups, n, k});
  require_dtype(text(name, ".data"), values, {DType::kUInt8});
  require_range(text("the last dimension of ", name), values.shape[2], 1, kMaxWidth);
  groups.size = values.shape[0];
  n.size = values.shape[1];
  const RowShape shape(weights.format, DType::kUInt8, static_cast<int>(values.shape[2]));
  const Dim scale_rows =
      weights.format == Format::kFp8Block ? Dim{"blocks", ceil_div<std::int64_t>(values.shape[1], 128)} : n;
  const Dim blocks{"blocks", shape.count[kScales]};
  require_tensor(text(name, ".scales"), weights.scales, device, {groups, scale_rows, blocks});
  is_int4(weights.format)
      ? require_dtype(text(name, ".scales"), weights.scales, {DType::kBFloat16, DType::kFloat16})
      : require_dtype(text(name, ".scales"), weights.scales, {shape.dtype[kScales]});
  check_zero_points(name, weights, {groups, n, blocks});
  if (weights.outer_scale.ndim == 0) return;
  if (weights.format != Format::kNvfp4)
    throw ValueError(
        text(name, " has an outer_scale, but is ", to_string(weights.format), ", and only 'nvfp4' has one."));
  require_tensor(text(name, ".outer_scale"), weights.outer_scale, device, {groups, n});
  require_dtype(text(name, ".outer_scale"), weights.outer_scale, {DType::kFloat32});
}

void check_row_format(std::string_view name, const Values& weights, Format format) {
  const Format needed = needed_row_format(weights.repacking);
  if (needed == Format::kPlain || format == Format::kPlain || format == needed) return;
  throw ValueError(text("format is ", to_string(format), ", but ", name, " is repacked for ",
                        to_string(needed), " rows. Use that, or repack it with no format."));
}

void check_alike(const Values& gate, const Values& up) {
  if (up.repacking != gate.repacking) {
    throw ValueError(
        "gate_up[0] and gate_up[1] are not repacked alike. Repack both or neither, and for the same rows.");
  }
  if (up.format != gate.format) {
    throw ValueError(text("gate_up[0] has format ", to_string(gate.format), " and gate_up[1] has ",
                          to_string(up.format), ", but they must have the same."));
  }
  require_dtype("gate_up[1]", up.data, {gate.data.dtype});
  if (!is_int4(gate.format)) return;
  require_dtype("gate_up[1].scales", up.scales, {gate.scales.dtype});
  if (up.zero_points.ndim != gate.zero_points.ndim) {
    throw ValueError(
        text("Only one of gate_up[0] and gate_up[1] has zero_points, but both or neither must. Give the "
             "other zero points of ",
             kDefaultZeroPoint, "."));
  }
}

Tensor transposed(Tensor stack) {
  std::swap(stack.shape[1], stack.shape[2]);
  std::swap(stack.strides[1], stack.strides[2]);
  return stack;
}

Weights weights_of(const Tensor& data, const Scaling& scaling) {
  Weights weights({scaling.format, data, scaling.scales, scaling.outer_scale, scaling.zero_points});
  weights.repacking = scaling.repacking;
  return weights;
}

Weights weights_for(Format format, const Weights& weights, const Launcher& launcher) {
  if (format != Format::kFp8 || weights.format != Format::kPlain) return weights;
  const Tensor& stack = weights.data;
  const Matrix first = matrix_of(stack, 0);
  const Tiles128 tiles{stack.shape[0] * stack.shape[1], stack.shape[1], weights.k(),
                       stack.strides[0] * size_of(stack.dtype) - stack.shape[1] * first.row_step};
  const Values blocks = allocate_blocks(tiles, 16, stack.device, launcher.context());
  launcher.quantize_weights({Format::kFp8Block, false, tiles.width, first, {}, Planes(blocks)}, tiles,
                            stack.device);
  return Weights({Format::kFp8Block, as_stack(blocks.data, stack.shape[0], stack.shape[1]),
                  as_stack(blocks.scales, stack.shape[0], tiles.down())});
}

}  // namespace tokenyard
