// The steps that wait for peers, and stopping. Each is one small block, so a waiting rank holds next to
// nothing.
#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/signals.cuh"
#include "exchange/protocol/dispatch_plan.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard::gpu {
namespace {

constexpr int kMeetThreads = 512;
constexpr int kPublishers = 512;
constexpr int kWeightThreads = kWarp + kPublishers;

struct WaitArgs {
  Endpoint at;
  CallInfo info;
};

struct WeightArgs {
  CombineCall call;
  WeightPhase part;
};

struct StopArgs {
  Endpoint at;
  Fault fault;
};

__global__ void __launch_bounds__(kWarp) exchange_open(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  prefetch_peers(args.at);
  BlockThreads<kWarp> threads;
  open_buffer(threads, args.at, args.info);
}

__global__ void __launch_bounds__(kWeightThreads, 1)
    combine_share_weights(const __grid_constant__ WeightArgs args) {
  await_previous_kernel();
  const CombineCall& call = args.call;
  const Tag number = next_weight_call(call.at);
  prefetch_peers(call.at);
  if (warp_index() == 0) {
    BlockThreads<kWarp> threads;
    if (args.part != WeightPhase::kAwait) open_buffer(threads, call.at, call.info);
    if (args.part != WeightPhase::kPublish) await_weights(threads, call.at, number);
  } else if (args.part != WeightPhase::kAwait) {
    publish_own_weights(call, number, static_cast<int>(threadIdx.x) - kWarp, kPublishers);
    sync_threads(1, kPublishers);
    if (warp_index() == 1) announce_weights(call, number, lane_index(), kWarp);
  }
}

__global__ void __launch_bounds__(kWarp) combine_meet(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  BlockThreads<kWarp> threads;
  meet_peers(threads, args.at, kInbox);
}

__global__ void __launch_bounds__(kMeetThreads, 1) dispatch_meet(const __grid_constant__ DispatchCall call) {
  await_previous_kernel();
  BlockThreads<kMeetThreads> threads;
  plan_receive(threads, call, meet_peers(threads, call.at, kOutbox, call.met_groups));
}

__global__ void exchange_stop(const __grid_constant__ StopArgs args) {
  await_previous_kernel();
  tokenyard::stop(args.at, kOutbox, args.fault);
}

const Kernel kOpen(exchange_open);
const Kernel kShareWeights(combine_share_weights);
const Kernel kStop(exchange_stop);
const Kernel kCombineMeet(combine_meet);
const Kernel kDispatchMeet(dispatch_meet);

}  // namespace

void open(const Queue& queue, const Endpoint& at, const CallInfo& info) {
  kOpen.launch(queue, {}, {at, info});
}
void stop(const Queue& queue, const Endpoint& at, const Fault& fault) {
  kStop.launch(queue, {.threads = 1}, {at, fault});
}
void share_weights(const Queue& queue, const CombineCall& call, WeightPhase part) {
  kShareWeights.launch(queue, {.threads = kWeightThreads}, {call, part});
}
void meet(const Queue& queue, const CombineCall& call) {
  kCombineMeet.launch(queue, {}, {call.at, call.info});
}
void meet(const Queue& queue, const DispatchCall& call) {
  kDispatchMeet.launch(queue, {.threads = kMeetThreads}, call);
}

}  // namespace tokenyard::gpu
