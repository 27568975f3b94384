// The kernels of returns.h. A thread takes a token.
#include <algorithm>

#include "core/cuda/device.cuh"
#include "exchange/cuda/kernels.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 256;

template <bool kSending>
__global__ void __launch_bounds__(kThreads, 1) move_returns(const __grid_constant__ ReturnCall call) {
  await_previous_kernel();
  const auto lane = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const auto lanes = static_cast<int>(gridDim.x * kThreads);
  kSending ? send_returns(call, lane, lanes) : receive_returns(call, lane, lanes);
}

const Kernel kSend(move_returns<true>);
const Kernel kReceive(move_returns<false>);

}  // namespace

void launch_returns(const Queue& queue, const ReturnCall& call, bool sending) {
  const Shape& shape = call.at.shape();
  const int most_tokens = sending ? shape.ranks * shape.max_tokens : call.tokens;
  (sending ? kSend : kReceive)
      .launch(queue, {std::clamp(ceil_div(most_tokens, kThreads), 1, queue.sms), kThreads}, call);
}

}  // namespace tokenyard::gpu
