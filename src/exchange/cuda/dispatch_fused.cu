// A small dispatch as one kernel. In each block, the first warps plan while the others move rows.
//
// No block waits for another's plan: each works out the groups in its own shared memory, and each warp finds
// the tokens that it is to receive. The first block's plan is the one that goes into the route.
#include <algorithm>

#include "exchange/cuda/dispatch_rows.cuh"
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/recv_queue.cuh"
#include "exchange/cuda/signals.cuh"
#include "exchange/cuda/slot_planner.cuh"
#include "formats/cuda/row_quantizer.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanWarps = 4;
constexpr int kPlanThreads = kPlanWarps * kWarp;
constexpr int kCopyWarps = 16;
constexpr int kMostPlanBytes = 32 * 1024;
constexpr int kPlannedBarrier = 2;
using Planner = SlotPlanner<kPlanWarps>;

struct FusedArgs {
  CopyPlan copy;  // For receiving. All kCopyWarps send.
  ScalePlan scales;
  int run_tokens;
  int route_words;    // Of a route, up to the end of its groups.
  int pieces;         // Of a row, in sending.
  DispatchCall call;  // Last, because most calls never read its end.
};

// There are fewer rows than warps, so they are sent in pieces.
constexpr int kVectorsInFlight = 8;
constexpr int kPieceVectors = kVectorsInFlight * kWarp;

__device__ void fill_outbox(const FusedArgs& args, const WarpShare& share) {
  const DispatchCall& call = args.call;
  if (call.quantize.format != Format::kPlain)
    return RowQuantizer(call.quantize, 0).quantize_rows(call.tokens, share);
  const int parts = args.pieces + (args.scales.count > 0 ? 1 : 0);
  for (int index = static_cast<int>(share.first); index < call.tokens * parts; index += share.stride) {
    const int part = index / call.tokens;
    const int token = index - part * call.tokens;
    if (part == args.pieces) {
      send_scales(call, token);
      continue;
    }
    const int first = part * kPieceVectors;
    const auto* from = reinterpret_cast<const uint4*>(call.x.of[kData].row(token).data) + first;
    copy_batches<kVectorsInFlight>(
        min(kPieceVectors, args.copy.row_bytes / 16 - first), [&](int i) { return from[i]; },
        [&](Row to, int i, uint4 bits) { reinterpret_cast<uint4*>(to.data)[first + i] = bits; },
        [&](auto store) { store({call.at.own().outbox(token), 16}); });
  }
}

// This block's view of the groups.
struct BlockPlan {
  RouteView route;
  std::int32_t* first_rows;

  __device__ BlockPlan(const FusedArgs& args, std::byte* shared)
      : route(args.call.route), first_rows(reinterpret_cast<std::int32_t*>(shared) + args.route_words) {
    if (args.call.plan && blockIdx.x > 0) route.attach(reinterpret_cast<std::int32_t*>(shared));
  }
};

// Out of line, like look_up_physical.
__device__ __noinline__ void fill_block_count_outputs(const DispatchCall& call) {
  BlockThreads<kPlanThreads> threads;
  fill_count_outputs(threads, call, [&](int /*source*/) { return call.at.own(); });
}

__device__ void plan_block(const FusedArgs& args, const BlockPlan& plan, CallNumber number) {
  const DispatchCall& call = args.call;
  const Endpoint& at = call.at;
  BlockThreads<kPlanThreads> threads;
  if (call.plan) {
    plan_groups(
        threads, at.layout, [&](int /*source*/) { return at.own(); }, at.groups(), call.packing,
        call.capacity, plan.route, plan.first_rows, blockIdx.x == 0 ? row_counters(at) : nullptr);
  }
  arrive_threads(kPlannedBarrier, kPlanThreads + args.copy.warps * kWarp);
  if (call.plan && blockIdx.x == 0 && threadIdx.x == 0) report_route(call, number);
  if (call.has_outputs && blockIdx.x == 0) fill_block_count_outputs(call);
  clear_gaps(call, plan.route, warp_index(), kPlanWarps);
}

__device__ void pull_tokens(const FusedArgs& args, const BlockPlan& plan, RowCopier& copier,
                            const WarpShare& share) {
  const DispatchCall& call = args.call;
  bool planned = false;
  const auto await_plan = [&] {
    if (!planned) sync_threads(kPlannedBarrier, kPlanThreads + args.copy.warps * kWarp);
    planned = true;
  };
  RecvQueue queue(call.at);
  RecvToken recv{};
  for (int index = static_cast<int>(share.first);; index += share.stride) {
    if (call.plan ? !queue.find(index, recv) : index >= call.route.header().recv_tokens) break;
    if (!call.plan) recv = call.route.recv_tokens()[index];
    pull_token<false>(call, args.scales, copier, recv, [&] {
      return find_rows(call, recv, index, [&] {
        await_plan();
        return plan.first_rows + recv.source * call.at.layout.most_groups;
      });
    });
  }
  await_plan();
  if (!call.plan || share.first != 0) return;
  call.route.header().recv_tokens = queue.recv_tokens();
  call.route.header().remote_tokens = queue.remote_tokens();
}

__global__ void __launch_bounds__((kPlanWarps + kCopyWarps) * kWarp, 1)
    dispatch_fused(const __grid_constant__ FusedArgs args) {
  const DispatchCall& call = args.call;
  const int warp = warp_index() - kPlanWarps;
  std::byte* plan_memory = shared_memory() + round_up(args.copy.shared_bytes(), 16);
  await_previous_kernel();
  // Here its read goes out with those of the call's number.
  const ExpertMap expert_map = call.at.expert_map();
  FusedCall steps(call.at, kOutbox, call.info);
  if (call.plan && warp < 0) {
    const int token = static_cast<int>(threadIdx.x);
    if (token < call.tokens) prefetch(call.ids.row(token).data);
  }
  const bool open = steps.open();
  if (open) {
    if (warp < 0) {
      Planner(call, expert_map, plan_memory).plan_run(args.run_tokens);
    } else {
      // The first warps have the rows, so the weights go to the last.
      const WarpShare last(kCopyWarps - 1 - warp, kCopyWarps);
      publish_weights(call, static_cast<int>(last.first) * kWarp + lane_index(), last.stride * kWarp);
      fill_outbox(args, WarpShare(warp, kCopyWarps));
    }
  }
  steps.announce_sent();
  if (warp >= 0) {
    const WarpShare share(warp, kCopyWarps);
    plan_expected_sums(call, expert_map, static_cast<int>(share.first) * kWarp + lane_index(),
                       share.stride * kWarp);
  }
  const bool met = steps.meet();
  if (!met) {
    BlockThreads<kPlanThreads> threads;
    if (warp < 0 && call.plan && blockIdx.x == 0) plan_nothing(threads, call);
    const WarpShare share(warp, kCopyWarps);
    if (warp >= 0) fill_rows(call, share.first, call.capacity, share.stride, 0xff);
    return;
  }
  const BlockPlan plan(args, plan_memory);
  if (warp < 0) {
    plan_block(args, plan, steps.number());
  } else if (warp < args.copy.warps) {
    RowCopier copier(args.copy, warp);
    pull_tokens(args, plan, copier, WarpShare(warp, args.copy.warps));
  }
  steps.finish();
  if (lane_index() == 0) await_stores_read();
}

const Kernel kFused(dispatch_fused);

}  // namespace

bool fused(const Queue& queue, const DispatchCall& call, int blocks) {
  const Shape& shape = call.at.shape();
  const int route_words = static_cast<int>(call.route.counts_offset()) + call.at.groups();
  const int plan_bytes =
      std::max(Planner::shared_bytes(shape), (route_words + shape.ranks * call.at.layout.most_groups) * 4);
  const bool aligned =
      call.rows.of[kData].aligned() && (call.quantize.format != Format::kPlain || call.x.of[kData].aligned());
  CopyPlan copy(call.shape, aligned, true, kCopyWarps, queue.shared_bytes - kMostPlanBytes - 2048);
  if (call.has_other_layout() || plan_bytes > kMostPlanBytes || copy.stage_bytes == 0) return false;
  copy.stores = L2Policy::kEvictFirst;
  const Grid grid{blocks, (kPlanWarps + kCopyWarps) * kWarp, copy.shared_bytes() + 16 + plan_bytes};
  kFused.launch(queue, grid,
                {copy, ScalePlan(call), Planner::run_tokens(call.tokens, blocks), route_words,
                 ceil_div(copy.row_bytes / 16, kPieceVectors), call});
  return true;
}

}  // namespace tokenyard::gpu
