// The two steps that wait for peers. Each is one small block, so a waiting rank holds next to nothing.
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/team.cuh"
#include "exchange/dispatch_plan.h"
#include "exchange/sequencing.h"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanThreads = 512;

struct WaitArgs {
  Endpoint at;
  Box box;
};

__global__ void __launch_bounds__(kWarp) exchange_open(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  BlockTeam<kWarp> team;
  open_buffer(team, args.at, args.box);
}

__global__ void __launch_bounds__(kWarp) combine_meet(const __grid_constant__ WaitArgs args) {
  await_previous_kernel();
  BlockTeam<kWarp> team;
  meet_peers(team, args.at, args.box);
}

__global__ void __launch_bounds__(kPlanThreads, 1) dispatch_meet(const __grid_constant__ DispatchCall call) {
  await_previous_kernel();
  BlockTeam<kPlanThreads> team;
  plan_receive(team, call, meet_peers(team, call.at, kOutbox));
}

const Kernel kOpen(exchange_open);
const Kernel kCombineMeet(combine_meet);
const Kernel kDispatchMeet(dispatch_meet);

}  // namespace

void open(const Queue& queue, const Endpoint& at, Box box) { kOpen.launch(queue, {}, {at, box}); }
void meet(const Queue& queue, const CombineCall& call) { kCombineMeet.launch(queue, {}, {call.at, kInbox}); }
void meet(const Queue& queue, const DispatchCall& call) {
  kDispatchMeet.launch(queue, {.threads = kPlanThreads}, call);
}

}  // namespace tokenyard::gpu
