// What the host hands to the kernel of epilogue/fp8_derivative.cuh.
#pragma once

#include "gemm/sm90/args.h"
#include "gemm/sm90/wgrad/panel.h"

namespace tokenyard::sm90 {

struct Fp8DerivativeArgs : GemmArgs {
  Derivative derivative;
  wgrad::Destination d_gate, d_up, intermediate;
};

// For a preactivation of this type.
const gpu::Kernel<Fp8DerivativeArgs>& fp8_derivative_kernel(DType dtype);

}  // namespace tokenyard::sm90
