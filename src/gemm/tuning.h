// The second half of select_kernel(), and called only by it: the tiles for a kernel that has been chosen.
// The rules were measured on an H100. None of them changes the bits.
#pragma once

#include "gemm/select.h"

namespace tokenyard {

TilePlan hopper_tiles(KernelKind kernel, const GemmProblem& problem, const DeviceInfo& device);
TilePlan portable_tiles(const GemmProblem& problem, const DeviceInfo& device);
TilePlan wgrad_tiles(KernelKind kernel, const WgradProblem& problem, const DeviceInfo& device);

}  // namespace tokenyard
