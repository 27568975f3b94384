// A split combine copies its biases, so that the caller's are free once it has started.
#include <algorithm>

#include "exchange/cuda/kernels.h"
#include "formats/cuda/vec8.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 1024;

struct CopyArgs {
  Matrix from, to;
  int rows, width;
};

__global__ void __launch_bounds__(kThreads, 1) copy_bias(const __grid_constant__ CopyArgs args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kThreads / kWarp);
  for (std::int64_t index = share.first; index < args.rows; index += share.stride) {
    const int row = static_cast<int>(index);
    for (int column = lane_index() * 8; column < args.width; column += kWarp * 8)
      store_vec8(load_vec8(args.from, row, column, args.width), args.to, row, column, args.width);
  }
}

const Kernel kCopy(copy_bias);

}  // namespace

void copy_biases(const Queue& queue, const CombineCall& call) {
  for (int index = 0; index < call.biases; ++index) {
    if (!call.given_bias[index]) continue;
    kCopy.launch(queue, {std::clamp(call.tokens, 1, queue.sms), kThreads},
                 {call.given_bias[index], call.bias[index], call.tokens, call.at.shape().hidden});
  }
}

}  // namespace tokenyard::gpu
