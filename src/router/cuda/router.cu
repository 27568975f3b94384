// The router's kernel. A warp takes a token at a time, and works in shared memory.
#include <algorithm>

#include "core/cuda/device.cuh"
#include "router/token.h"

namespace tokenyard::gpu {
namespace {

constexpr int kMaxRouterWarps = 32;

struct Warp {
  static constexpr int kSize = kWarp;

  __device__ static int lane() { return lane_index(); }
  __device__ static void sync() { __syncwarp(); }

  __device__ static IndexedKey max(IndexedKey own) {
    const SortKey key = __reduce_max_sync(kAllLanes, key_of(own));
    return IndexedKey{key} << 32 |
           __reduce_max_sync(kAllLanes, key == key_of(own) ? static_cast<unsigned>(own) : 0U);
  }

  __device__ static IndexedKey max_among(int lanes, IndexedKey own) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2)
      own = std::max(own, __shfl_xor_sync(kAllLanes, own, distance));
    return own;
  }

  __device__ static float sum(float own) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) own += __shfl_xor_sync(kAllLanes, own, distance);
    return own;
  }
};

template <Scoring kScoring>
__global__ void __launch_bounds__(kMaxRouterWarps* kWarp, 1)
    route_tokens(const __grid_constant__ RouterJob job) {
  auto* scratch = reinterpret_cast<std::uint32_t*>(shared_memory()) + warp_index() * job.scratch_words();
  const WarpShare share(warp_index(), static_cast<int>(blockDim.x) / kWarp);
  await_previous_kernel();
  for (std::int64_t token = share.first; token < job.tokens; token += share.stride)
    TokenRouter<Warp, kScoring>(job, token, scratch).run();
}

// In the order of Scoring.
const Kernel<RouterJob> kKernels[]{Kernel(route_tokens<Scoring::kSoftmax>),
                                   Kernel(route_tokens<Scoring::kSigmoid>),
                                   Kernel(route_tokens<Scoring::kSqrtSoftplus>)};

}  // namespace

void route(const RouterJob& job, Device device, const Context& context) {
  const Queue queue(device, context);
  const int bytes = job.scratch_words() * 4;
  const int blocks = static_cast<int>(std::min<std::int64_t>(job.tokens, queue.sms));
  const int warps = static_cast<int>(std::min<std::int64_t>(
      {ceil_div<std::int64_t>(job.tokens, blocks), kMaxRouterWarps, queue.shared_bytes / bytes}));
  kKernels[static_cast<int>(job.scoring)].launch(queue, {blocks, warps * kWarp, warps * bytes}, job);
}

}  // namespace tokenyard::gpu
