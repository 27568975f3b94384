// tma/'s pipeline, with the arguments and the shared memory of Hopper's GEMM kernels.
#pragma once

#include "gemm/sm90/args.h"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::sm90 {

using Pipeline = tma::Pipeline<GemmArgs>;

__device__ inline tma::SharedStorage<kSharedBytes>& storage() { return tma::storage<GemmArgs>(); }

}  // namespace tokenyard::sm90
