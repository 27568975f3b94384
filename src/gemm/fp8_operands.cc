#include "gemm/common/fp8_operands.h"

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <utility>

#include "gemm/common/alignment.h"
#include "gemm/common/device_info.h"
#include "gemm/select.h"

namespace tokenyard {
namespace {

#if defined(TOKENYARD_CUDA) && !defined(TOKENYARD_WITHOUT_SM90)
constexpr bool kHasKernels = true;
#else
constexpr bool kHasKernels = false;
#endif

[[noreturn, maybe_unused]] void refuse() {
  throw std::runtime_error("This build of tokenyard has no kernels for Hopper.");
}

}  // namespace

bool can_quantize_operand(const Values& from) {
  return (from.format == Format::kPlain || from.format == Format::kFp8) && is_aligned_along(from.data, 1) &&
         Matrix(from.data).row_step <= std::numeric_limits<std::uint32_t>::max();
}

bool can_differentiate_to_fp8(const Derivative& derivative) {
  const auto readable = [](const Matrix& half) {
    return half.aligned() && std::in_range<std::uint32_t>(half.row_step);
  };
  return is_plain_swiglu(derivative.activation) && readable(derivative.gate) && readable(derivative.up) &&
         derivative.width % block_width(Format::kFp8) == 0;
}

Operand quantize_operand(const Values& from, const std::optional<Tensor>& indices, DType dtype,
                         const Groups& groups, bool with_rows, const Context& context) {
  if constexpr (kHasKernels) {
    return sm90::wgrad::quantize_operand(from, indices, dtype, groups, with_rows, context);
  } else {
    refuse();
  }
}

std::optional<Derived> differentiate_to_fp8(GemmProblem problem, const Derivative& derivative, bool apart,
                                            const Context& context) {
  const Tensor& rows = problem.rows.data;
  problem.out = Tensor::dense(nullptr, {rows.shape[0], derivative.width}, derivative.gate.dtype, rows.device);
  const KernelPlan plan = select_kernel(problem, supported_device_info(rows.device, context.sms));
  if (plan.kernel != KernelKind::kHopperFp8) return std::nullopt;
  if constexpr (kHasKernels) {
    return sm90::differentiate_to_fp8(problem, derivative, apart, plan, context);
  } else {
    refuse();
  }
}

}  // namespace tokenyard
