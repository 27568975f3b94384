// A small dispatch as one kernel. A call of a few tokens first tries packets.
#include <algorithm>

#include "exchange/cuda/dispatch_packets.cuh"
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/recv_queue.cuh"
#include "exchange/cuda/slot_planner.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = (kFusedPlanWarps + kFusedCopyWarps) * kWarp;
constexpr int kMostPlanBytes = 32 * 1024;
using Planner = SlotPlanner<kFusedPlanWarps>;

struct FusedArgs {
  PacketPlan by_packets;
  CopyPlan copy;  // For receiving. All kFusedCopyWarps send.
  ScalePlan scales;
  int run_tokens;
  int route_words;
  DispatchCall call;  // Last, because most calls never read its end.
};

__device__ void fill_outbox(const DispatchCall& call, const WarpShare& share) {
  const WindowView box = call.at.own_box();
  if (call.quantize.format != Format::kPlain)
    return RowQuantizer(call.quantize, box.row(0)).quantize_rows(call.tokens, share);
  copy_tokens(call, 0, call.tokens, box.outbox(0), call.at.layout.row_bytes, share);
}

__device__ void pull_tokens(const FusedArgs& args, BlockPlan& groups, int warp) {
  const DispatchCall& call = args.call;
  const WarpShare share(warp, args.copy.warps);
  RowCopier copier(args.copy, warp);
  RecvQueue queue(call.at);
  RecvToken recv{};
  for (int index = static_cast<int>(share.first);; index += share.stride) {
    if (call.plan ? !queue.find(index, recv) : index >= call.route.header().recv_tokens) break;
    if (!call.plan) recv = call.route.recv_tokens()[index];
    pull_token<false>(call, args.scales, copier, recv, [&] {
      return find_rows_in_window(call, recv, index, true, [&] { return groups.first_rows(recv.source); });
    });
  }
  groups.await();
  if (!call.plan || share.first != 0) return;
  call.route.header().recv_tokens = queue.recv_tokens();
  call.route.header().remote_tokens = queue.remote_tokens();
}

__device__ void take_four_steps(const FusedArgs& args, const ExpertMap& expert_map, FusedCall& steps) {
  const DispatchCall& call = args.call;
  const int warp = warp_index() - kFusedPlanWarps;
  std::byte* plan_memory = shared_memory() + round_up(args.copy.shared_bytes(), 16);
  if (call.plan && warp < 0) {
    const int token = static_cast<int>(threadIdx.x);
    if (token < call.tokens) prefetch(call.ids.row(token).data);
  }
  if (steps.open()) {
    if (warp < 0) {
      Planner(call, expert_map, plan_memory).plan_run(args.run_tokens);
    } else {
      // The first warps have the rows, so the weights go to the last.
      const WarpShare last(kFusedCopyWarps - 1 - warp, kFusedCopyWarps);
      publish_weights(call, static_cast<int>(last.first) * kWarp + lane_index(), last.stride * kWarp);
      fill_outbox(call, WarpShare(warp, kFusedCopyWarps));
    }
  }
  steps.announce_sent();
  const WarpShare share(warp, kFusedCopyWarps);
  if (warp >= 0)
    plan_expected_sums(call, expert_map, static_cast<int>(share.first) * kWarp + lane_index(),
                       share.stride * kWarp);
  if (!steps.meet()) {
    BlockThreads<kFusedPlanThreads> threads;
    if (warp < 0 && call.plan && blockIdx.x == 0) plan_nothing(threads, call);
    if (warp >= 0) fill_rows(call, share.first, call.capacity, share.stride, 0xff);
    return;
  }
  BlockPlan groups(call, plan_memory, args.route_words, args.copy.warps);
  if (warp < 0) {
    groups.make([&at = call.at](int source) { return at.metadata_from(source); }, steps.user_number());
  } else if (warp < args.copy.warps) {
    pull_tokens(args, groups, warp);
  }
  steps.finish();
  if (lane_index() == 0) await_stores_read();
}

__global__ void __launch_bounds__(kThreads, 1) dispatch_fused(const __grid_constant__ FusedArgs args) {
  if (!kHasTma) return;
  const DispatchCall& call = args.call;
  await_previous_kernel();
  // Here its read goes out with those of the call's number.
  const ExpertMap expert_map = call.at.expert_map();
  FusedCall steps(call.at, kOutbox, call.info);
  if (args.by_packets.tried && steps.go_on_if(true) && steps.mailboxes().usable()) {
    if (PacketDispatch(call, args.by_packets, steps).run(expert_map, args.route_words)) return;
  }
  take_four_steps(args, expert_map, steps);
}

const Kernel kFused(dispatch_fused);

}  // namespace

bool fused(const Queue& queue, const DispatchCall& call, int blocks) {
  const int plan_bytes = std::max(Planner::shared_bytes(call.at.shape()), BlockPlan::shared_bytes(call));
  const bool aligned =
      call.rows.of[kData].aligned() && (call.quantize.format != Format::kPlain || call.x.of[kData].aligned());
  const int shared_bytes = queue.shared_bytes - kStaticSharedBytes;
  CopyPlan copy(call.shape, aligned, true, kFusedCopyWarps, shared_bytes - kMostPlanBytes);
  if (call.has_other_layout() || plan_bytes > kMostPlanBytes || copy.stage_bytes == 0) return false;
  copy.stores = L2Policy::kEvictFirst;
  const PacketPlan by_packets(call, blocks, shared_bytes);
  if (!may_poll_from(blocks, call.at)) return false;
  const Grid grid{blocks, kThreads, std::max(copy.shared_bytes() + 16 + plan_bytes, by_packets.shared_bytes)};
  kFused.launch(queue, grid,
                {by_packets, copy, ScalePlan(call), Planner::run_tokens(call.tokens, blocks),
                 BlockPlan::route_words(call), call});
  return true;
}

}  // namespace tokenyard::gpu
