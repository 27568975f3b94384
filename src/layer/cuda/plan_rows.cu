// A local dispatch's planning, in two short kernels. Each block takes a run of tokens. The first kernel
// counts each run's slots by expert, and from those counts the second knows where each run's rows begin.
#include <cuda/std/utility>

#include "exchange/cuda/slot_planner.cuh"
#include "layer/cuda/block_sum.cuh"
#include "layer/cuda/local_route.h"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;

struct PlanArgs {
  RouteView route;
  int tokens, top_k, experts;
  int warp_tokens;
  Matrix ids, topk_weights;
  float* row_weights;
  int* run_counts;  // [blocks, experts]
  DeviceErrors* errors;

  // Negative for an unused slot or a bad id.
  __device__ int expert_of(int slot) const {
    const std::int64_t id = ids.integer(slot / top_k, slot % top_k);
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  // Of this block's warp, or with kWarps of the next block.
  __device__ int first_token(int warp) const {
    return min((static_cast<int>(blockIdx.x) * kWarps + warp) * warp_tokens, tokens);
  }
};

// Clears `size` counters, and adds this warp's slots to `own`, which is among them.
__device__ void count_slots(const PlanArgs& args, int size, int* own) {
  auto* all = reinterpret_cast<int*>(shared_memory());
  for (auto i = static_cast<int>(threadIdx.x); i < size; i += kThreads) all[i] = 0;
  __syncthreads();
  const int end = args.first_token(warp_index() + 1) * args.top_k;
  for (int slot = args.first_token(warp_index()) * args.top_k + lane_index(); slot < end; slot += kWarp) {
    if (const int expert = args.expert_of(slot); expert >= 0) atomicAdd(&own[expert], 1);
  }
}

__global__ void __launch_bounds__(kThreads) count_runs(const __grid_constant__ PlanArgs args) {
  await_previous_kernel();
  auto* counts = reinterpret_cast<int*>(shared_memory());
  count_slots(args, args.experts, counts);
  const int end = args.first_token(kWarps);
  for (int token = args.first_token(0) + static_cast<int>(threadIdx.x); token < end; token += kThreads) {
    ExpectedSums& expected = args.route.expected_sums()[token];
    bool used = false, poisoned = false;
    for (int slot = 0; slot < args.top_k; ++slot) {
      const std::int64_t id = args.ids.integer(token, slot);
      if (id >= args.experts) args.errors->note_bad_id(id, args.experts);
      poisoned |= id >= args.experts;
      used |= id >= 0 && id < args.experts;
    }
    expected.places = 0;
    expected.own_place = used ? 0 : -1;
    expected.poisoned = poisoned;
    // Tokens with no slot are listed too, and have no rows.
    args.route.recv_tokens()[token].token = token;
    args.route.recv_tokens()[token].source = args.route.recv_tokens()[token].place = 0;
  }
  __syncthreads();
  for (auto expert = static_cast<int>(threadIdx.x); expert < args.experts; expert += kThreads)
    args.run_counts[blockIdx.x * args.experts + expert] = counts[expert];
}

__global__ void __launch_bounds__(kThreads) place_slots(const __grid_constant__ PlanArgs args) {
  await_previous_kernel();
  const auto thread = static_cast<int>(threadIdx.x);
  const int own_warp = warp_index();  // A shuffle, so not inside a loop that some lanes leave.
  auto* earlier = reinterpret_cast<int*>(shared_memory());  // The slots of earlier runs, by expert,
  int* later = earlier + args.experts;                      // those of the others,
  int* by_warp = later + args.experts;                      // and this run's.
  int* own = by_warp + own_warp * args.experts;
  count_slots(args, (2 + kWarps) * args.experts, own);
  for (int expert = lane_index(); expert < args.experts; expert += kWarp) {
    int before = 0, others = 0;
#pragma unroll 9
    for (int run = own_warp; run < static_cast<int>(gridDim.x); run += kWarps)
      (run < static_cast<int>(blockIdx.x) ? before : others) += args.run_counts[run * args.experts + expert];
    atomicAdd(&earlier[expert], before);
    atomicAdd(&later[expert], others);
  }
  __syncthreads();

  const int share = ceil_div(args.experts, kThreads);
  const int last = min((thread + 1) * share, args.experts);
  int rows = 0;
  for (int expert = thread * share; expert < last; ++expert) rows += earlier[expert] + later[expert];
  auto [start, total] = block_sum(rows);
  for (int expert = thread * share; expert < last; ++expert) {
    const int count = earlier[expert] + later[expert];
    if (blockIdx.x == 0) {
      args.route.starts()[expert] = start;
      args.route.counts()[expert] = count;
    }
    for (int warp = 0, row = start + earlier[expert]; warp < kWarps; ++warp)
      row += cuda::std::exchange(by_warp[warp * args.experts + expert], row);
    start += count;
  }
  if (blockIdx.x == 0 && thread == 0)
    args.route.header() = {.rows_needed = total, .recv_tokens = args.tokens, .align = 1};
  __syncthreads();

  // In order, so that no atomic decides a row.
  const int end = args.first_token(own_warp + 1) * args.top_k;
  for (int first = args.first_token(own_warp) * args.top_k; first < end; first += kWarp) {
    const int slot = first + lane_index();
    const int expert = slot < end ? args.expert_of(slot) : -1;
    const int row = count_in_order(own, expert);
    if (slot < end) args.route.rows(0, 0)[slot] = expert >= 0 ? row : kElsewhere;
    if (expert >= 0) args.row_weights[row] = args.topk_weights.real(slot / args.top_k, slot % args.top_k);
  }
}

const Kernel kCountRuns(count_runs);
const Kernel kPlaceSlots(place_slots);

}  // namespace

void plan_rows(const Tensor& topk_ids, const Tensor& topk_weights, const Route& route,
               const Tensor& row_weights, const Context& context) {
  const Queue queue(topk_ids.device, context);
  const auto tokens = static_cast<int>(route.tokens);
  const auto experts = static_cast<int>(route.groups.counts.shape[0]);
  const int warp_tokens = ceil_div(tokens, queue.sms * kWarps);
  const int blocks = ceil_div(tokens, warp_tokens * kWarps);
  const Tensor counts = context.allocate({blocks, experts, sizeof(int)}, DType::kUInt8, queue.device);
  const PlanArgs args{local_view(route),
                      tokens,
                      static_cast<int>(topk_ids.shape[1]),
                      experts,
                      warp_tokens,
                      Matrix(topk_ids),
                      Matrix(topk_weights),
                      row_weights.as<float>(),
                      counts.as<int>(),
                      device_errors(queue.device)};
  kCountRuns.launch(queue, {blocks, kThreads, experts * 4}, args);
  kPlaceSlots.launch(queue, {blocks, kThreads, (2 + kWarps) * experts * 4}, args);
}

}  // namespace tokenyard::gpu
