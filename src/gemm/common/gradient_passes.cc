#include "gemm/common/gradient_passes.h"

#include "gemm/common/rows.h"
#include "tokenyard/gemm.h"
#include "tokenyard/limits.h"

namespace tokenyard {

std::unique_ptr<GradientPasses> make_passes(const Groups& groups, std::int64_t capacity,
                                            const Context& context) {
#ifdef TOKENYARD_CUDA
  if (groups.counts.device.is_cuda()) return gpu::make_passes(groups, capacity, context);
#endif
  return cpu::make_passes(groups, capacity, context);
}

void clear_unused_rows(const Tensor& rows, const Groups& groups, const Context& context) {
  require_sms(context.sms);
  require_supported(rows.device);
  require_well_formed("rows", rows);
  if (rows.ndim != 1) require_tensor("rows", rows, rows.device, {{"capacity"}, {"width"}});
  require_dtype("rows", rows, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  const std::int64_t width = rows.ndim == 1 ? 1 : rows.shape[1];
  require_range("the number of rows", rows.shape[0], 0, kMaxRows);
  require_range("the width of rows", width, 1, std::int64_t{2} * kMaxWidth);
  check_groups(groups, rows.device, rows.shape[0]);
  make_passes(groups, rows.shape[0], context)->clear_unused(Matrix(rows), static_cast<int>(width));
}

}  // namespace tokenyard
