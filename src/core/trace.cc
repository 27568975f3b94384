#include "core/trace.h"

#ifdef TOKENYARD_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace tokenyard {

#ifdef TOKENYARD_CUDA
Traced::Traced(const char* name) { nvtxRangePushA(name); }
Traced::~Traced() { nvtxRangePop(); }
#else
Traced::Traced(const char* /*name*/) {}
Traced::~Traced() = default;
#endif

}  // namespace tokenyard
