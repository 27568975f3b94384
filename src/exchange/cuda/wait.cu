// The only kernels that wait for peers. Each is one small block, so a waiting rank holds next to nothing.
#include <cub/block/block_scan.cuh>
#include <cuda/ptx>

#include "core/cuda/device.cuh"
#include "exchange/cuda/kernels.h"
#include "exchange/dispatch_plan.h"
#include "exchange/sequencing.h"

namespace tokenyard::gpu {
namespace {

constexpr int kPlanThreads = 512;

// The team of routing/plan.h and exchange/sequencing.h, as one block.
template <int kThreads>
class BlockTeam {
 public:
  __device__ int lane() const { return static_cast<int>(threadIdx.x); }
  __device__ int size() const { return kThreads; }
  __device__ void sync() const { __syncthreads(); }
  __device__ bool any(bool flag) const { return __syncthreads_or(flag) != 0; }
  __device__ void pause() const { __nanosleep(20); }
  __device__ double seconds() const { return 1e-9 * static_cast<double>(now() - start_); }

  __device__ int exclusive_sum(int value, int& total) const {
    using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    Scan(storage).ExclusiveSum(value, value, total);
    sync();
    return value;
  }

  // A warp takes its lanes' words one after another, so that neighbouring bits are written together.
  template <class Body>
  __device__ void for_each_bit(std::uint32_t bits, int key, int first, Body body) const {
    for (unsigned lanes = __ballot_sync(kAllLanes, bits != 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      const std::uint32_t word = __shfl_sync(kAllLanes, bits, lane);
      const int its_key = __shfl_sync(kAllLanes, key, lane);
      const int number = __shfl_sync(kAllLanes, first, lane) + count_bits(word & ((1U << lane_index()) - 1));
      if ((word >> lane_index() & 1U) != 0) body(its_key, lane_index(), number);
    }
  }

 private:
  __device__ static std::int64_t now() {
    return static_cast<std::int64_t>(cuda::ptx::get_sreg_globaltimer());
  }

  std::int64_t start_ = now();
};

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

__global__ void __launch_bounds__(kPlanThreads) dispatch_meet(const __grid_constant__ DispatchCall call) {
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
