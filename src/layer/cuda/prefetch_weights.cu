#include <algorithm>

#include "core/cuda/device.cuh"
#include "gemm/common/cuda/weight_prefetch.h"
#include "layer/overlap.h"

namespace tokenyard::gpu {
namespace {

// One SM cannot ask for lines as fast as memory delivers them.
constexpr int kBlocks = 32;

// About half of Hopper's L2, which keeps a line in both of its halves if both read it.
constexpr std::int64_t kL2Bytes = std::int64_t{24} << 20;

// The pieces lie among this many times their bytes. Further on, L2 would drop them before the GEMM came.
constexpr int kSpread = 2;

__global__ void __launch_bounds__(kWarp) prefetch_to_l2(const __grid_constant__ WeightPrefetch prefetch) {
  await_previous_kernel();
  prefetch.start();
}

const Kernel kPrefetch(prefetch_to_l2);

}  // namespace

void prefetch_weights(const Tensor& stack, std::int64_t slots, int neighbours, const Context& context) {
  const Queue queue(stack.device, context);
  const std::int64_t bytes = kL2Bytes / neighbours, experts = stack.shape[0];
  const std::int64_t an_expert = stack.shape[1] * stack.shape[2] * size_of(stack.dtype);
  const std::int64_t first = std::min(ceil_div(kSpread * bytes, an_expert), experts);
  const WeightPrefetch prefetch(stack.slice(0, 0, first), ceil_div(slots * first, experts), bytes);
  if (queue.hopper && prefetch) kPrefetch.launch(queue, {std::min(kBlocks, queue.sms), kWarp}, prefetch);
}

}  // namespace tokenyard::gpu
