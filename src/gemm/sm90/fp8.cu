// The kernels for block-scaled FP8 rows and weights.
#include "gemm/sm90/mainloop/loop_fp8.cuh"
// After that, which configures CuTe.
#include "gemm/sm90/epilogue/fp8.cuh"
#include "gemm/sm90/epilogue/fp8_sinks.cuh"

namespace tokenyard::sm90 {
namespace {

template <bool kActivated, bool kGated, class Sink, class Args = GemmArgs>
gpu::Kernel<Args> compose() {
  using Loop = LoopFp8<kGated>;
  using Epilogue = Fp8Epilogue<kActivated, kGated, std::same_as<Args, TrainingArgs>>;
  return gpu::Kernel<Args>(grouped_gemm<RowsFor<Loop>, Loop, Epilogue, Sink, Args>);
}

// An activation's result feeds the next GEMM, so it leaves as FP8.
const gpu::Kernel<GemmArgs> kPlainKernel = compose<false, false, Sink16Bit>();
const gpu::Kernel<GemmArgs> kActivatedKernel = compose<true, false, QuantizingSink>();
const gpu::Kernel<GemmArgs> kGatedKernel = compose<true, true, QuantizingSink>();
const gpu::Kernel<TrainingArgs> kSavingKernel = compose<true, true, QuantizingSink, TrainingArgs>();

}  // namespace

const gpu::Kernel<TrainingArgs>& saving_fp8_kernel() { return kSavingKernel; }

const gpu::Kernel<GemmArgs>& fp8_kernel(bool activated, bool gated) {
  if (gated) return kGatedKernel;
  return activated ? kActivatedKernel : kPlainKernel;
}

}  // namespace tokenyard::sm90
