// A block takes a destination and reads every id, so nothing has to be cleared first.
#include <algorithm>

#include "core/cuda/device.cuh"
#include "exchange/layout/destinations.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads, 1) destinations(const __grid_constant__ DestinationsJob job) {
  await_previous_kernel();
  const auto thread = static_cast<int>(threadIdx.x);
  auto* slots = reinterpret_cast<int*>(shared_memory());
  for (auto rank = static_cast<int>(blockIdx.x); rank < job.ranks; rank += static_cast<int>(gridDim.x)) {
    const int groups = job.partition.count(rank);
    for (int group = thread; group < groups; group += kThreads) slots[group] = 0;
    __syncthreads();
    int tokens = 0;
    for (std::int64_t token = thread; token - thread < job.tokens; token += kThreads) {
      tokens +=
          __syncthreads_count(token < job.tokens &&
                              job.count_token(token, rank, [&](int group) { atomicAdd(&slots[group], 1); }));
    }
    for (int group = thread; group < groups; group += kThreads)
      job.slots_per_expert[job.partition.first(rank) + group] = slots[group];
    if (thread == 0) job.tokens_per_rank[rank] = tokens;
  }
}

const Kernel kDestinations(destinations);

}  // namespace

void count_destinations(const DestinationsJob& job, Device device, const Context& context) {
  const Queue queue(device, context);
  kDestinations.launch(queue, {std::min(job.ranks, queue.sms), kThreads, job.partition.most() * 4}, job);
}

}  // namespace tokenyard::gpu
