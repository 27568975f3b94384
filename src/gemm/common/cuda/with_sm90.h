// A build for other GPUs leaves out the sm90/ folders. On Hopper it fails as any kernel does that was not
// built for it.
#pragma once

#include "core/cuda/runtime.h"

namespace tokenyard::gpu {

#ifdef TOKENYARD_WITHOUT_SM90
inline constexpr bool kWithSm90 = false;
#else
inline constexpr bool kWithSm90 = true;
#endif

inline void refuse_sm90() { check(cudaErrorNoKernelImageForDevice, "Launching a kernel"); }

}  // namespace tokenyard::gpu
