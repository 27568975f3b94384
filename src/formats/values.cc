#include "formats/values.h"

#include <array>

#include "core/trace.h"
#include "formats/int4.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

void require_whole_bytes(Format format, std::string_view name, std::int64_t width) {
  if (has_4_bits(format) && width % 2 != 0) {
    throw ValueError(
        text(name, " is ", width, ", but ", to_string(format), " packs pairs, so it must be even."));
  }
}

Values quantize_int4(const Tensor& x, Format format, bool zero_points, const Context& context) {
  const int width = static_cast<int>(x.shape[1]);
  const RowShape shape(format, x.dtype, width);
  Values values = allocate_values(format, shape, x.shape[0], false, x.device, context);
  if (zero_points)
    values.zero_points = context.allocate({x.shape[0], shape.count[kScales]}, DType::kUInt8, x.device);
  const Int4Job job{x.shape[0],
                    width,
                    block_width(format),
                    Matrix(x),
                    Matrix(values.data),
                    Matrix(values.scales),
                    Matrix(values.zero_points)};
#ifdef TOKENYARD_CUDA
  if (x.device.is_cuda()) {
    gpu::quantize(job, x.device, context);
    return values;
  }
#endif
  cpu::quantize(job, context);
  return values;
}

}  // namespace

std::string to_string(Format format) {
  constexpr std::array kNames{"None",     "'fp8'",     "'fp8_block'", "'mxfp8'",    "'mxfp4'",    "'nvfp4'",
                              "'logfmt'", "'fp8_row'", "'int4_g32'",  "'int4_g64'", "'int4_g128'"};
  static_assert(kNames.size() == static_cast<std::size_t>(kLastFormat) + 1);
  const auto index = static_cast<std::size_t>(format);
  return index < kNames.size() ? kNames[index] : text("the unknown format ", index);
}

void require_row_format(Format format, std::string_view name, std::int64_t width) {
  if (!is_row_format(format)) {
    throw ValueError(text("format is ", to_string(format),
                          ", but rows must be 'fp8', 'fp8_row', 'mxfp8', 'mxfp4' or 'nvfp4'."));
  }
  require_whole_bytes(format, name, width);
}

void require_weight_format(Format format, std::string_view name) {
  if (is_weight_format(format)) return;
  throw ValueError(text(name, " is ", to_string(format),
                        ", but that is no format for weights. Those are 'fp8', 'fp8_row', "
                        "'fp8_block', 'mxfp8', 'mxfp4', 'nvfp4', 'int4_g32', 'int4_g64' and 'int4_g128'."));
}

void require_round_scale(Format format, bool round_scale) {
  if (round_scale && (format == Format::kPlain || format == Format::kNvfp4 || is_int4(format))) {
    throw ValueError(text("round_scale is set, but format is ", to_string(format),
                          ", which has no scales to round to powers of two."));
  }
}

void require_quantized(std::string_view name, const Values& values, Device device, Dim rows,
                       std::int64_t width) {
  const RowShape shape(values.format, DType::kUInt8, static_cast<int>(width));
  require_tensor(text(name, ".data"), values.data, device,
                 {rows, {has_4_bits(values.format) ? "hidden / 2" : "hidden", shape.count[kData]}});
  require_dtype(text(name, ".data"), values.data, {DType::kUInt8});
  rows.size = values.data.shape[0];
  require_tensor(text(name, ".scales"), values.scales, device, {rows, {"blocks", shape.count[kScales]}});
  require_dtype(text(name, ".scales"), values.scales, {shape.dtype[kScales]});
  if (values.zero_points.ndim != 0)
    throw ValueError(
        text(name, " has zero_points, but is ", to_string(values.format), ", and only INT4 has them."));
  if (shape.count[kOuter] == 0) return;
  require_tensor(text(name, ".outer_scale"), values.outer_scale, device, {rows});
  require_dtype(text(name, ".outer_scale"), values.outer_scale, {DType::kFloat32});
}

Values allocate_values(Format format, const RowShape& shape, std::int64_t rows, bool column_scales,
                       Device device, const Context& context) {
  Values values(context.allocate({rows, shape.count[kData]}, shape.dtype[kData], device));
  values.format = format;
  if (format == Format::kPlain) return values;
  const DType dtype = shape.dtype[kScales];
  if (column_scales) {
    const std::int64_t padded = round_up<std::int64_t>(rows, 16 / size_of(dtype));
    values.scales = context.allocate({shape.count[kScales], padded}, dtype, device);
    values.scales.shape = {rows, shape.count[kScales]};
    values.scales.strides = {1, padded};
  } else {
    values.scales = context.allocate({rows, shape.count[kScales]}, dtype, device);
  }
  if (shape.count[kOuter] != 0) values.outer_scale = context.allocate({rows}, DType::kFloat32, device);
  return values;
}

Values allocate_blocks(const Tiles128& tiles, int row_align, Device device, const Context& context) {
  return {Format::kFp8Block,
          context.allocate({tiles.rows, round_up(tiles.width, row_align)}, DType::kUInt8, device)
              .slice(1, 0, tiles.width),
          context.allocate({tiles.scale_rows(), ceil_div(tiles.width, 128)}, DType::kFloat32, device)};
}

void run_quantize(const QuantizeJob& job, const Tiles128& tiles, [[maybe_unused]] Device device,
                  const Context& context) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return gpu::quantize(job, tiles, device, context);
#endif
  cpu::quantize(job, tiles, context);
}

Values quantize(const Tensor& x, Format format, const QuantizeOptions& options, const Context& context) {
  const Traced range("tokenyard quantize");
  require_sms(context.sms);
  require_supported(x.device);
  require_tensor("x", x, x.device, {{"n"}, {"k"}});
  require_dtype("x", x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  require_range("the last dimension of x", x.shape[1], 1, kMaxWidth);
  if (format == Format::kPlain) throw ValueError("format is None, but quantize needs one.");
  require_weight_format(format, "format");
  require_whole_bytes(format, "the last dimension of x", x.shape[1]);
  if (options.zero_points && !is_int4(format))
    throw ValueError(
        text("zero_points is set, but format is ", to_string(format), ", and only INT4 has them."));
  require_round_scale(format, options.round_scale);
  if (options.outer_scale) {
    if (format != Format::kNvfp4)
      throw ValueError(
          text("outer_scale is given, but format is ", to_string(format), ", and only 'nvfp4' has one."));
    require_tensor("outer_scale", *options.outer_scale, x.device, {{"n", x.shape[0]}});
    require_dtype("outer_scale", *options.outer_scale, {DType::kFloat32});
  }
  const Tiles128 tiles{x.shape[0], options.matrix_rows.value_or(x.shape[0]), static_cast<int>(x.shape[1])};
  if (tiles.rows > 0 && (tiles.matrix_rows < 1 || tiles.rows % tiles.matrix_rows != 0)) {
    throw ValueError(
        text("matrix_rows is ", tiles.matrix_rows, ", but must divide the ", tiles.rows, " rows of x."));
  }

  if (is_int4(format)) return quantize_int4(x, format, options.zero_points, context);
  const RowShape shape(format, x.dtype, tiles.width);
  Values values = format == Format::kFp8Block
                      ? allocate_blocks(tiles, 1, x.device, context)
                      : allocate_values(format, shape, tiles.rows, false, x.device, context);
  run_quantize(
      {format, options.round_scale, tiles.width, Matrix(x), Matrix(options.outer_scale), Planes(values)},
      tiles, x.device, context);
  return values;
}

}  // namespace tokenyard
