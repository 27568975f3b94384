// The receiving half of dispatch. A warp pulls a received token once, and fans it out to the token's rows.
#include <algorithm>

#include "exchange/cuda/dispatch_rows.cuh"
#include "exchange/cuda/kernels.h"
#include "exchange/cuda/signals.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kMostWarps = 24;
constexpr int kLeastWarps = 6;

// On the whole device: enough to keep HBM or NVLink busy. Any more only waits in queues, and pushes a token
// out of L2 before its last reader has come.
constexpr int kBytesInFlight = 3840 * 1024;

// A stage is idle while its warp finds the rows, which counts for about this much of it.
constexpr int kLookupBytes = 400;

constexpr int kMostSmallTokens = 512;

struct ReceiveArgs {
  DispatchCall call;
  CopyPlan copy;
  ScalePlan scales;
};

template <bool kAnyLayout>
__device__ void pull_tokens(const ReceiveArgs& args, const WarpShare& share) {
  const DispatchCall& call = args.call;
  const RecvList list = call.chunk.list(call.route);
  const int count = list.count;
  const RecvToken* recv_tokens = list.tokens;
  RowCopier copier(args.copy, warp_index());
  RecvToken next = share.first < count ? recv_tokens[share.first] : RecvToken{};
  for (std::int64_t index = share.first; index < count; index += share.stride) {
    const RecvToken recv = next;
    if (index + share.stride < count) next = recv_tokens[index + share.stride];
    if (!call.chunk.takes(recv)) continue;
    pull_token<kAnyLayout>(call, args.scales, copier, recv, [&] {
      if (kAnyLayout && call.by_token) return find_token_row(call, recv, index);
      return find_rows_in_window(call, recv, index, call.tokens <= kMostSmallTokens,
                                 [&] { return call.at.own().first_rows(recv.source); });
    });
  }
}

// The rows with no token: those past the last, or all if the exchange has stopped.
__device__ void fill_other_layouts(const DispatchCall& call, const WarpShare& share, bool stopped) {
  if (call.by_token) {
    describe_spare_rows(call, stopped ? 0 : call.route.header().rows_needed,
                        static_cast<int>(share.first) * kWarp + lane_index(), share.stride * kWarp);
  }
  if (!stopped || !call.outputs.exponents) return;
  for (std::int64_t row = share.first; row < call.capacity; row += share.stride) {
    for (int block = lane_index(); block < call.shape.count[kScales]; block += kWarp)
      store_exponent(exponents_of(call, static_cast<int>(row)), block, kInfinityBits);
  }
}

template <bool kAnyLayout>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    dispatch_receive(const __grid_constant__ ReceiveArgs args) {
  await_previous_kernel();
  const DispatchCall& call = args.call;
  const WarpShare share(warp_index(), args.copy.warps);
  const bool stopped = call.at.stopped();
  if (kAnyLayout && (stopped || call.chunk.last)) fill_other_layouts(call, share, stopped);
  if (stopped) return fill_rows(call, share.first, call.capacity, share.stride, 0xff);
  pull_tokens<kAnyLayout>(args, share);
  if (call.chunk.last) {
    clear_gaps(call, call.route, warp_index(), args.copy.warps);
    // The peers wait only for the reads.
    announce_when_done(call.at, kOutbox, Flag::kOffered);
  }
  if (lane_index() == 0) await_stores_read();
}

const Kernel kReceive(dispatch_receive<false>);
const Kernel kReceiveAnyLayout(dispatch_receive<true>);

}  // namespace

void receive(const Queue& queue, const DispatchCall& call) {
  const bool aligned = call.rows.of[kData].aligned() && (!call.at.local() || call.x.of[kData].aligned());
  const int blocks = std::clamp(call.capacity, 1, queue.sms);
  CopyPlan copy(call.shape, aligned, queue.hopper, kMostWarps, queue.shared_bytes);
  if (copy.stage_bytes > 0 && !call.at.local()) {
    const int enough =
        kBytesInFlight / (call.at.neighbours * blocks) / std::max(copy.stage_bytes - kLookupBytes, 1);
    copy.warps = std::min(copy.warps, std::max(enough, kLeastWarps));
  }
  copy.stores = L2Policy::kEvictFirst;
  // Over half of the shared memory, so that each block gets an SM, and its bandwidth, to itself.
  const Grid grid{blocks, copy.warps * kWarp, std::max(copy.shared_bytes(), queue.shared_bytes / 2 + 1024),
                  cluster_for(call.chunk, queue, blocks)};
  (call.has_other_layout() ? kReceiveAnyLayout : kReceive).launch(queue, grid, {call, copy, ScalePlan(call)});
}

}  // namespace tokenyard::gpu
