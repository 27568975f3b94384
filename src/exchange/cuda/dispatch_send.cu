// The sending half of dispatch. In each block, some warps plan while the others fill the outbox.
#include <algorithm>

#include "exchange/cuda/dispatch_rows.cuh"
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/signals.cuh"
#include "exchange/cuda/slot_planner.cuh"
#include "formats/cuda/row_quantizer.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanWarps = 16;
constexpr int kPlanThreads = kPlanWarps * kWarp;
constexpr int kWarps = 32;
using Planner = SlotPlanner<kPlanWarps>;

struct SendArgs {
  DispatchCall call;
  CopyPlan copy;
  int run_tokens;
};

__device__ void plan(const SendArgs& args) {
  const DispatchCall& call = args.call;
  const int block = static_cast<int>(blockIdx.x);
  const ExpertMap expert_map = call.at.expert_map();
  Planner(call, expert_map, shared_memory() + args.copy.shared_bytes()).plan_run(args.run_tokens);
  // From the last block backwards, since with few tokens those have no run.
  const int blocks = static_cast<int>(gridDim.x);
  publish_weights(call, (blocks - 1 - block) * kPlanThreads + static_cast<int>(threadIdx.x),
                  blocks * kPlanThreads);
  const WarpShare share(warp_index(), kPlanWarps);
  plan_expected_sums(call, expert_map, static_cast<int>(share.first) * kWarp + lane_index(),
                     share.stride * kWarp);
}

__device__ void fill_outbox(const SendArgs& args, int warp) {
  const DispatchCall& call = args.call;
  const WindowView box = call.at.own_box();
  const WarpShare share(warp, args.copy.warps);
  if (call.quantize.format != Format::kPlain)
    return RowQuantizer(call.quantize, box.row(0)).quantize_rows(call.tokens, share);

  RowCopier copier(args.copy, warp);
  for (std::int64_t index = share.first; index < call.tokens; index += share.stride) {
    const int token = static_cast<int>(index);
    copier.copy(call.x.of[kData].row(token), box.outbox(0), call.at.layout.row_bytes, [&] {
      send_scales(call, token);
      return LaneRows{{lane_index() == 0 ? token : -1, -1}};
    });
  }
  if (lane_index() == 0) await_stores_done();
}

__global__ void __launch_bounds__(kWarps* kWarp, 1) dispatch_send(const __grid_constant__ SendArgs args) {
  await_previous_kernel();
  if (args.call.at.stopped()) return;
  if (const int warp = warp_index(); warp < kPlanWarps) {
    plan(args);
  } else {
    fill_outbox(args, warp - kPlanWarps);
  }
  if (args.call.chunk.last) announce_when_done(args.call.at, kOutbox, Flag::kSent);
}

const Kernel kSend(dispatch_send);

}  // namespace

void send(const Queue& queue, const DispatchCall& call) {
  const Shape& shape = call.at.shape();
  const int plan_bytes = Planner::shared_bytes(shape);
  CopyPlan copy(call.shape, call.x.of[kData].aligned(),
                queue.hopper && call.quantize.format == Format::kPlain,
                call.fills_outbox() ? kWarps - kPlanWarps : 0, queue.shared_bytes - plan_bytes);
  copy.loads = L2Policy::kEvictFirst;
  const int blocks = std::clamp(call.fills_outbox() ? call.tokens : ceil_div(call.tokens, 32), 1, queue.sms);
  const Grid grid{blocks, kPlanThreads + copy.warps * kWarp, copy.shared_bytes() + plan_bytes};
  kSend.launch(queue, grid, {call, copy, Planner::run_tokens(call.tokens, blocks)});
}

}  // namespace tokenyard::gpu
