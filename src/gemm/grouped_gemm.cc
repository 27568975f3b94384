#include "core/matrix.h"
#include "gemm/problem.h"
#include "tokenyard/gemm.h"
#include "tokenyard/limits.h"

namespace tokenyard {

void check_rows(const Tensor& rows, const Groups& groups, const Context& context) {
  require_sms(context.sms);
  require_supported(rows.device, Work::kProducts);
  require_tensor("rows", rows, rows.device, {{"capacity"}, {"width"}});
  require_values("rows", rows);
  require_range("the number of rows", rows.shape[0], 0, kMaxRows);
  require_range("the width of rows", rows.shape[1], 1, kMaxWidth);
  require_tensor("groups.starts", groups.starts, rows.device, {{"groups"}});
  require_tensor("groups.counts", groups.counts, rows.device, {{"groups", groups.starts.shape[0]}});
  require_dtype("groups.starts", groups.starts, {DType::kInt32});
  require_dtype("groups.counts", groups.counts, {DType::kInt32});
  require_range("the number of groups", groups.starts.shape[0], 0, kMaxExperts);
  if (rows.device.is_cuda()) return;
  for (int group = 0; group < groups.starts.shape[0]; ++group) {
    const std::int64_t start = Matrix(groups.starts).integer(group);
    const std::int64_t count = Matrix(groups.counts).integer(group);
    if (count == 0 || (count > 0 && start >= 0 && start + count <= rows.shape[0])) continue;
    throw ValueError(text("groups has start ", start, " and count ", count, " for group ", group,
                          ", but must stay within the ", rows.shape[0], " rows."));
  }
}

void check_weight(std::string_view name, const Tensor& weight, const Tensor& rows,
                  std::initializer_list<Dim> dims) {
  require_tensor(name, weight, rows.device, dims);
  require_dtype(name, weight, {rows.dtype});
}

void check_bias(std::string_view name, const std::optional<Tensor>& bias, const Tensor& rows,
                std::initializer_list<Dim> dims) {
  if (!bias) return;
  require_tensor(name, *bias, rows.device, dims);
  if (bias->dtype != DType::kFloat32) require_dtype(name, *bias, {rows.dtype});
}

Tensor gemm_output(const Tensor& rows, Dim width, const std::optional<Tensor>& out, const Context& context) {
  if (!out) return context.allocate({rows.shape[0], width.size.value_or(0)}, rows.dtype, rows.device);
  require_output(*out, rows, {{"capacity", rows.shape[0]}, width});
  return *out;
}

void run(const GemmProblem& problem, const Context& context) {
  if (problem.out.elements() == 0 || problem.groups.counts.elements() == 0) return;
#ifdef TOKENYARD_CUDA
  if (problem.rows.device.is_cuda()) return sm90::run(problem, context);
#endif
  cpu::run(problem, context);
}

Tensor grouped_gemm(const Tensor& rows, const Tensor& w, const Groups& groups, const GemmOptions& options,
                    const Context& context) {
  check_rows(rows, groups, context);
  const Dim count{"groups", groups.counts.shape[0]};
  check_weight("w", w, rows, {count, {"n"}, {"k", rows.shape[1]}});
  require_range("n, the second dimension of w,", w.shape[1], 1, std::int64_t{2} * kMaxWidth);
  const Dim n{"n", w.shape[1]};
  check_bias("bias", options.bias, rows, {count, n});
  const GemmProblem problem{.rows = rows,
                            .w = w,
                            .bias = options.bias,
                            .groups = groups,
                            .out = gemm_output(rows, n, options.out, context)};
  require_separate(problem.out, "rows", rows);
  run(problem, context);
  return problem.out;
}

}  // namespace tokenyard
