// The kernels for a layer with a few rows an expert.
#include "gemm/sm90/split_k/kernel.cuh"
#include "gemm/sm90/split_k/stored_weights.cuh"

namespace tokenyard::sm90::split_k {
namespace {

const gpu::Kernel<Args> kBFloat16Kernel(split_k_gemm<PlainWeights<DType::kBFloat16>>);
const gpu::Kernel<Args> kFloat16Kernel(split_k_gemm<PlainWeights<DType::kFloat16>>);
const gpu::Kernel<Args> kFp8Kernel(split_k_gemm<Fp8Weights<kWideRows, false>>);
const gpu::Kernel<Args> kMxfp8Kernel(split_k_gemm<Fp8Weights<kWideRows, true>>);

}  // namespace

const gpu::Kernel<Args>& wide_kernel_for(const Values& w, DType type) {
  if (w.format == Format::kPlain) return type == DType::kBFloat16 ? kBFloat16Kernel : kFloat16Kernel;
  return w.format == Format::kMxfp8 ? kMxfp8Kernel : kFp8Kernel;
}

}  // namespace tokenyard::sm90::split_k
