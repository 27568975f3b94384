#include "gemm/common/fp8_operands.h"

#include <cstdint>
#include <limits>
#include <stdexcept>

#include "gemm/common/alignment.h"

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
  return is_plain_swiglu(derivative.activation) && derivative.gate.aligned() && derivative.up.aligned() &&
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

Derived differentiate_to_fp8(const Tensor& grad, const Derivative& derivative, bool apart,
                             const Groups& groups, const Context& context) {
  if constexpr (kHasKernels) {
    return sm90::wgrad::differentiate_to_fp8(grad, derivative, apart, groups, context);
  } else {
    refuse();
  }
}

}  // namespace tokenyard
