// Finds groups that share a row.
#include <algorithm>

#include "core/cuda/device.cuh"
#include "gemm/common/cuda/args.h"

namespace tokenyard::gpu {
namespace {

constexpr int kOverlapThreads = 256;

// A block compares one group at a time with each later one.
__global__ void __launch_bounds__(kOverlapThreads) find_overlap(const __grid_constant__ GroupList list) {
  await_previous_kernel();
  for (int group = static_cast<int>(blockIdx.x); group < list.groups; group += static_cast<int>(gridDim.x)) {
    const RowSpan own = list.span(group);
    for (int later = group + 1 + static_cast<int>(threadIdx.x); later < list.groups;
         later += kOverlapThreads) {
      if (own.overlaps(list.span(later))) store_unfenced(list.errors->groups_overlap, 1U);
    }
  }
}

const Kernel kFindOverlap(find_overlap);

}  // namespace

void check_disjoint(const Groups& groups, std::int64_t capacity, const Context& context) {
  const Queue queue(groups.counts.device, context);
  const GroupList list(groups, capacity);
  if (list.groups > 1) kFindOverlap.launch(queue, {std::min(list.groups, queue.sms), kOverlapThreads}, list);
}

}  // namespace tokenyard::gpu
