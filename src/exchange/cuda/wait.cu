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
constexpr int kWeighThreads = kWarp + kPublishers;

struct WaitArgs {
  Endpoint at;
  Intent intent;
};

struct WeighArgs {
  CombineCall call;
  Weighing part;
};

struct StopArgs {
  Endpoint at;
  Fault fault;
};

__global__ void __launch_bounds__(kWarp) exchange_open(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  BlockTeam<kWarp> team;
  open_buffer(team, args.at, args.intent);
}

__global__ void __launch_bounds__(kWeighThreads, 1) combine_weigh(const __grid_constant__ WeighArgs args) {
  await_previous_kernel();
  const CombineCall& call = args.call;
  const CallNumber number = next_weighing(call.at);
  if (warp_index() == 0) {
    BlockTeam<kWarp> team;
    if (args.part != Weighing::kAwait) open_buffer(team, call.at, call.intent);
    if (args.part != Weighing::kPublish) await_weights(team, call.at, number);
  } else if (args.part != Weighing::kAwait) {
    prefetch(call.at.own().peers() + threadIdx.x % call.at.shape().ranks);
    publish_own_weights(call, number, static_cast<int>(threadIdx.x) - kWarp, kPublishers);
    sync_threads(1, kPublishers);
    if (warp_index() == 1) announce_weights(call.at, number, lane_index(), kWarp);
  }
}

__global__ void __launch_bounds__(kWarp) combine_meet(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  BlockTeam<kWarp> team;
  meet_peers(team, args.at, kInbox);
}

__global__ void __launch_bounds__(kMeetThreads, 1) dispatch_meet(const __grid_constant__ DispatchCall call) {
  await_previous_kernel();
  BlockTeam<kMeetThreads> team;
  plan_receive(team, call, meet_peers(team, call.at, kOutbox));
}

__global__ void exchange_stop(const __grid_constant__ StopArgs args) {
  await_previous_kernel();
  tokenyard::stop(args.at, kOutbox, args.fault);
}

const Kernel kOpen(exchange_open);
const Kernel kWeigh(combine_weigh);
const Kernel kStop(exchange_stop);
const Kernel kCombineMeet(combine_meet);
const Kernel kDispatchMeet(dispatch_meet);

}  // namespace

void open(const Queue& queue, const Endpoint& at, const Intent& intent) {
  kOpen.launch(queue, {}, {at, intent});
}
void stop(const Queue& queue, const Endpoint& at, const Fault& fault) {
  kStop.launch(queue, {.threads = 1}, {at, fault});
}
void weigh(const Queue& queue, const CombineCall& call, Weighing part) {
  kWeigh.launch(queue, {.threads = kWeighThreads}, {call, part});
}
void meet(const Queue& queue, const CombineCall& call) {
  kCombineMeet.launch(queue, {}, {call.at, call.intent});
}
void meet(const Queue& queue, const DispatchCall& call) {
  kDispatchMeet.launch(queue, {.threads = kMeetThreads}, call);
}

}  // namespace tokenyard::gpu
