// How much shared memory the kernels plan with.
#pragma once

#include "tokenyard/context.h"

namespace tokenyard::gpu {

// The most for one block. TOKENYARD_SHARED_KIB lowers it for the whole process, so that one GPU can run the
// plans of a smaller one. A launch that asks for more then fails, as it would there.
int shared_bytes_of(Device device);

}  // namespace tokenyard::gpu
