// grouped_gemm: its checks, and the GemmProblem that it makes of its arguments.
#include "core/trace.h"
#include "formats/values.h"
#include "gemm/common/problem.h"
#include "tokenyard/gemm.h"
#include "tokenyard/limits.h"

namespace tokenyard {

void check_bias(std::string_view name, const std::optional<Tensor>& bias, const Values& rows,
                std::initializer_list<Dim> dims) {
  if (!bias) return;
  require_tensor(name, *bias, rows.data.device, dims);
  if (bias->dtype == DType::kFloat32) return;
  rows.format == Format::kPlain ? require_dtype(name, *bias, {rows.data.dtype}) : require_values(name, *bias);
}

void check_row_weights(const std::optional<Tensor>& weights, std::int64_t capacity, Device device) {
  if (!weights) return;
  require_tensor("weights", *weights, device, {{"capacity", capacity}});
  require_dtype("weights", *weights, {DType::kFloat32});
}

void check_writers(const Groups& groups, std::int64_t capacity, const Context& context) {
  if (!groups.counts.device.is_cuda()) check_disjoint(groups, capacity, context);
}

void check_gemm(const Values& rows, const Values& w, const Groups& groups, const GemmOptions& options,
                const Context& context) {
  check_rows(rows, groups, context);
  check_writers(groups, rows.data.shape[0], context);
  check_operands(rows, w, groups.counts.shape[0], options);
}

void check_operands(const Values& rows, const Values& w, std::int64_t groups, const GemmOptions& options) {
  const Dim count{"groups", groups};
  check_weights("w", w, rows, count, {"n"}, {"k", width_of(rows)});
  require_range("n, the second dimension of w,", w.data.shape[1], 1, std::int64_t{2} * kMaxWidth);
  check_bias("bias", options.bias, rows, {count, {"n", w.data.shape[1]}});
  require_row_format(options.format, "k", width_of(rows));
  check_row_format("w", w, options.format);
  check_row_weights(options.weights, rows.data.shape[0], rows.data.device);
}

Tensor gemm_output(const Values& rows, Dim width, const std::optional<Tensor>& out, const Context& context) {
  const Tensor like{.dtype = result_type(rows, out), .device = rows.data.device};
  if (!out) return context.allocate({rows.data.shape[0], width.size.value_or(0)}, like.dtype, like.device);
  require_output(*out, like, {{"capacity", rows.data.shape[0]}, width});
  return *out;
}

Tensor checked_output(const Values& rows, const Values& w, const GemmOptions& options,
                      const Context& context) {
  Tensor out = gemm_output(rows, {"n", w.data.shape[1]}, options.out, context);
  require_separate(out, "rows", rows.data);
  return out;
}

GemmProblem make_gemm_problem(const Values& rows, const Values& w, const Spans& groups,
                              const GemmOptions& options, const Tensor& out, const Launcher& launcher) {
  GemmProblem problem{.rows = rows_in(gemm_row_format(options.format, w), rows, groups, launcher),
                      .w = weights_for(options.format, Weights(w), launcher),
                      .bias = options.bias,
                      .row_weights = options.weights,
                      .groups = groups,
                      .out = out};
  if (problem.rows.format != rows.format) problem.groups.scale_skip = 0;
  return problem;
}

Tensor grouped_gemm(const Values& rows, const Values& w, const Groups& groups, const GemmOptions& options,
                    const Context& context) {
  const Traced range("tokenyard grouped_gemm");
  check_gemm(rows, w, groups, options, context);
  Tensor out = checked_output(rows, w, options, context);
  run(make_gemm_problem(rows, w, groups, options, out, context), context);
  return out;
}

}  // namespace tokenyard
