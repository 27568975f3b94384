#include "core/cuda/device.cuh"
#include "gemm/common/wgrad.h"
#include "layer/cuda/local_route.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 1024;

struct IndexArgs {
  RouteView route;
  int slots;
  int top_k;
  int* row_tokens;
  int* slot_rows;
};

__global__ void __launch_bounds__(kThreads, 1) index_slots(const __grid_constant__ IndexArgs args) {
  await_previous_kernel();
  for (std::int64_t slot = blockIdx.x * kThreads + threadIdx.x; slot < args.slots;
       slot += gridDim.x * kThreads) {
    const int token = static_cast<int>(slot) / args.top_k;
    const ExpectedSums expected = args.route.expected_sums()[token];
    // Only a token that has a slot here has its rows in the plan.
    const int row = expected.own_place >= 0 ? args.route.rows(0, 0)[slot] : kElsewhere;
    if (row >= 0) args.row_tokens[row] = token;
    args.slot_rows[slot] = expected.poisoned ? SlotSums::kPoisoned : max(row, SlotSums::kNone);
  }
}

const Kernel kIndexRows(index_slots);

}  // namespace

RowIndices index_rows(const Route& route, const Context& context) {
  const Queue queue(route.plan.device, context);
  const auto tokens = static_cast<int>(route.tokens);
  const auto top_k = static_cast<int>(route.capacity / tokens);
  RowIndices found{context.allocate({route.capacity}, DType::kInt32, queue.device),
                   context.allocate({tokens, top_k}, DType::kInt32, queue.device)};
  kIndexRows.launch(
      queue, {queue.sms, kThreads},
      {local_view(route), tokens * top_k, top_k, found.row_tokens.as<int>(), found.slot_rows.as<int>()});
  return found;
}

}  // namespace tokenyard::gpu
