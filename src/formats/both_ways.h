// Quantises weights for the forward GEMM and for the input gradient's together.
#pragma once

#include "tokenyard/context.h"
#include "tokenyard/quantize.h"

namespace tokenyard::gpu {

// From a 16-bit `stack`, which is read fastest if it is contiguous along its last dimension. `to` and
// `transposed` are stacks of kFp8Block whose rows start on 16 bytes.
void quantize_both_ways(const Tensor& stack, const Values& to, const Values& transposed,
                        const Context& context);

}  // namespace tokenyard::gpu
