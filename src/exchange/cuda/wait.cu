// The two steps that wait for peers, and stopping. Each is one small block, so a waiting rank holds next to
// nothing.
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/team.cuh"
#include "exchange/dispatch_plan.h"
#include "exchange/sequencing.h"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanThreads = 512;

struct WaitArgs {
  Endpoint at;
  Intent intent;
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

__global__ void __launch_bounds__(kWarp) combine_meet(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  BlockTeam<kWarp> team;
  meet_peers(team, args.at, kInbox);
}

__global__ void __launch_bounds__(kPlanThreads, 1) dispatch_meet(const __grid_constant__ DispatchCall call) {
  await_previous_kernel();
  BlockTeam<kPlanThreads> team;
  plan_receive(team, call, meet_peers(team, call.at, kOutbox));
}

__global__ void exchange_stop(const __grid_constant__ StopArgs args) {
  await_previous_kernel();
  tokenyard::stop(args.at, kOutbox, args.fault);
}

const Kernel kOpen(exchange_open);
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
void meet(const Queue& queue, const CombineCall& call) {
  kCombineMeet.launch(queue, {}, {call.at, call.intent});
}
void meet(const Queue& queue, const DispatchCall& call) {
  kDispatchMeet.launch(queue, {.threads = kPlanThreads}, call);
}

}  // namespace tokenyard::gpu
