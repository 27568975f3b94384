// The kernel for down's input gradient in block-scaled FP8, whose epilogue makes the next GEMMs' operands.
#include "gemm/sm90/mainloop/loop_fp8.cuh"
// After that, which configures CuTe.
#include "gemm/sm90/epilogue/fp8_derivative.cuh"

namespace tokenyard::sm90 {
namespace {

template <DType kType>
gpu::Kernel<Fp8DerivativeArgs> compose() {
  using Loop = LoopFp8<false>;
  return gpu::Kernel<Fp8DerivativeArgs>(
      grouped_gemm<RowsFor<Loop>, Loop, Fp8DerivativeEpilogue<kType>, TeamSink<kType>, Fp8DerivativeArgs>);
}

const gpu::Kernel<Fp8DerivativeArgs> kBFloat16Kernel = compose<DType::kBFloat16>();
const gpu::Kernel<Fp8DerivativeArgs> kFloat16Kernel = compose<DType::kFloat16>();

}  // namespace

const gpu::Kernel<Fp8DerivativeArgs>& fp8_derivative_kernel(DType dtype) {
  return dtype == DType::kBFloat16 ? kBFloat16Kernel : kFloat16Kernel;
}

}  // namespace tokenyard::sm90
