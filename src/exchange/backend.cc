#include "exchange/backend.h"

namespace tokenyard {

std::unique_ptr<Steps> make_steps([[maybe_unused]] Device device, const Context& context,
                                  const Interrupt& interrupt) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return gpu::make_steps(device, context);
#endif
  return cpu::make_steps(context, interrupt);
}

std::unique_ptr<Timeline> make_timeline([[maybe_unused]] Device device) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return gpu::make_timeline(device);
#endif
  return cpu::make_timeline();
}

}  // namespace tokenyard
