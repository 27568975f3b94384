// The kernels for about one row an expert.
#include "gemm/sm90/split_k/kernel.cuh"
#include "gemm/sm90/split_k/panel_weights.cuh"
#include "gemm/sm90/split_k/stored_weights.cuh"

namespace tokenyard::sm90::split_k {
namespace {

template <DType kType>
struct Kernels {
  gpu::Kernel<Args> mxfp4{split_k_gemm<PanelWeights<PanelE2m1<kType, Format::kMxfp4>>>};
  gpu::Kernel<Args> nvfp4{split_k_gemm<PanelWeights<PanelE2m1<kType, Format::kNvfp4>>>};
  gpu::Kernel<Args> int4{split_k_gemm<PanelWeights<PanelInt4<kType>>>};

  const gpu::Kernel<Args>& of(Format format) const {
    if (is_int4(format)) return int4;
    return format == Format::kMxfp4 ? mxfp4 : nvfp4;
  }
};

const Kernels<DType::kBFloat16> kBFloat16Kernels;
const Kernels<DType::kFloat16> kFloat16Kernels;
const gpu::Kernel<Args> kFp8Kernel(split_k_gemm<Fp8Weights<kNarrowRows, false>>);
const gpu::Kernel<Args> kMxfp8Kernel(split_k_gemm<Fp8Weights<kNarrowRows, true>>);
const gpu::Kernel<Args> kMxfp4Fp8Kernel(split_k_gemm<PanelWeights<PanelMxfp4Fp8>>);
const gpu::Kernel<Args> kMxfp4Fp8BlocksKernel(split_k_gemm<PanelWeights<PanelMxfp4Fp8, true>>);
const gpu::Kernel<Args> kInt4Fp8Kernel(split_k_gemm<PanelWeights<PanelInt4Fp8>>);

}  // namespace

const gpu::Kernel<Args>& narrow_kernel_for(const Values& w, DType type) {
  if (!multiplies_in_fp8(w))
    return type == DType::kBFloat16 ? kBFloat16Kernels.of(w.format) : kFloat16Kernels.of(w.format);
  if (!is_repacked(w)) return w.format == Format::kMxfp8 ? kMxfp8Kernel : kFp8Kernel;
  if (w.repacking == Repacking::kForFp8Blocks) return kMxfp4Fp8BlocksKernel;
  return is_int4(w.format) ? kInt4Fp8Kernel : kMxfp4Fp8Kernel;
}

}  // namespace tokenyard::sm90::split_k
