// The kernels of returns.h. A thread takes a token, or if the values are summed one of its columns.
#include <algorithm>

#include "core/cuda/device.cuh"
#include "exchange/cuda/kernels.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSummingThreads = 1024;

template <bool kSending>
__global__ void __launch_bounds__(kSummingThreads, 1) move_returns(const __grid_constant__ ReturnCall call) {
  await_previous_kernel();
  const auto lane = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const auto lanes = static_cast<int>(gridDim.x * blockDim.x);
  kSending ? send_returns(call, lane, lanes) : receive_returns(call, lane, lanes);
}

const Kernel kSendReturns(move_returns<true>);
const Kernel kReceiveReturns(move_returns<false>);

}  // namespace

void launch_returns(const Queue& queue, const ReturnCall& call, bool sending) {
  const Shape& shape = call.at.shape();
  const int most_tokens = sending ? shape.ranks * shape.max_tokens : call.tokens;
  (sending ? kSendReturns : kReceiveReturns)
      .launch(queue,
              {std::clamp(ceil_div(most_tokens, kThreads), 1, queue.sms),
               call.summed ? kSummingThreads : kThreads},
              call);
}

}  // namespace tokenyard::gpu
