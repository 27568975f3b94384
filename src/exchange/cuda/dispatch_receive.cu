// The receiving half of dispatch. A warp pulls a visiting token once, and fans it out to the token's rows.
#include <algorithm>

#include "exchange/cuda/kernels.h"
#include "exchange/cuda/row_copier.cuh"
#include "exchange/dispatch_plan.h"

namespace tokenyard::gpu {
namespace {

constexpr int kMostWarps = 32;

struct ReceiveArgs {
  DispatchCall call;
  CopyPlan copy;
};

__device__ LaneRows find_rows(const DispatchCall& call, const Visit& visit, Visit& recorded) {
  const Shape& shape = call.at.shape();
  LaneRows rows;
  int first_slot = kMaxTopK;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + lane_index();
    rows.index[i] = slot < shape.top_k ? receive_slot(call, visit, slot) : kElsewhere;
    if (rows.index[i] != kElsewhere) first_slot = min(first_slot, slot);
  }
  first_slot = __reduce_min_sync(kAllLanes, first_slot);
  if (call.plan && lane_index() == 0) recorded.place = shape.place(call.at.rank, first_slot);
  return rows;
}

__device__ void pull_tokens(const ReceiveArgs& args, const WarpShare& share) {
  const DispatchCall& call = args.call;
  const int count = call.route.header().visits;
  Visit* visits = call.route.visits();
  RowCopier copier(args.copy, warp_index());
  Visit next = share.first < count ? visits[share.first] : Visit{};
  for (std::int64_t index = share.first; index < count; index += share.stride) {
    const Visit visit = next;
    if (index + share.stride < count) next = visits[index + share.stride];
    copier.copy(call.source_row(visit), call.rows.data, call.rows.row_step,
                [&] { return find_rows(call, visit, visits[index]); });
  }
  RowCopier::finish();
}

__device__ void fill_rows(const DispatchCall& call, std::int64_t first, int end, int stride,
                          std::uint16_t bits, float weight) {
  for (std::int64_t row = first; row < end; row += stride) {
    fill_row(call.rows.row(row), call.at.shape().hidden, bits);
    if (call.row_weights && lane_index() == 0) call.row_weights.row(row).at<float>(0) = weight;
  }
}

// Blocks share out the groups, and a block's warps the rows of a gap.
__device__ void clear_gaps(const DispatchCall& call, int warps) {
  if (call.route.header().align == 1) return;
  for (int group = static_cast<int>(blockIdx.x); group < call.at.groups();
       group += static_cast<int>(gridDim.x)) {
    const Gap gap = gap_after(call.route, group, call.capacity);
    fill_rows(call, std::int64_t{gap.begin} + warp_index(), gap.end, warps, 0, 0.0F);
  }
}

__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    dispatch_receive(const __grid_constant__ ReceiveArgs args) {
  await_previous_kernel();
  const DispatchCall& call = args.call;
  const WarpShare share(warp_index(), args.copy.warps);
  if (call.at.stopped())
    return fill_rows(call, share.first, call.capacity, share.stride, kNanBits, from_bfloat16(kNanBits));
  pull_tokens(args, share);
  clear_gaps(call, args.copy.warps);
  announce_when_done(call.at, kOutbox, News::kReleased);
}

const Kernel kReceive(dispatch_receive);

}  // namespace

void receive(const Queue& queue, const DispatchCall& call) {
  const CopyPlan copy(call.at.shape().hidden, call.x.aligned() && call.rows.aligned(), kMostWarps,
                      kMaxSharedBytes);
  const Grid grid{std::clamp(call.capacity, 1, queue.sms), copy.warps * kWarp, copy.shared_bytes()};
  kReceive.launch(queue, grid, {call, copy});
}

}  // namespace tokenyard::gpu
