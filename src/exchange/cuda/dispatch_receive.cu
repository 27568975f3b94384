// The receiving half of dispatch. A warp pulls a visiting token once, and fans it out to the token's rows.
#include <algorithm>

#include "exchange/cuda/kernels.h"
#include "exchange/cuda/row_copier.cuh"
#include "exchange/dispatch_plan.h"

namespace tokenyard::gpu {
namespace {

constexpr int kMostWarps = 32;
constexpr int kLeastWarps = 6;

// On the whole device: enough to keep HBM or NVLink busy. Any more only waits in queues, and pushes a token
// out of L2 before its last reader has come.
constexpr int kBytesInFlight = 3840 * 1024;

struct ReceiveArgs {
  DispatchCall call;
  CopyPlan copy;
  int scale_count;  // Scales that are bytes go four at a time where they can.
  int scale_size;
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

// `find()` gives the LaneRows. It runs once the first scales are on their way.
template <class Find>
__device__ void pull_scales(const ReceiveArgs& args, const Visit& visit, Find find) {
  const DispatchCall& call = args.call;
  const auto pull = [&](Plane plane, int count, int size) {
    const Matrix& to = call.rows.of[plane];
    copy_entries({call.source_row(visit, plane).data, size}, count, size, [&](auto store) {
      for_each_row(find(),
                   [&](int row) { store({to.row(row).data, max(to.column_step, std::int64_t{size})}); });
    });
  };
#pragma unroll 1
  for (int plane = kScales; plane < kPlanes && call.shape.count[plane] != 0; ++plane) {
    pull(static_cast<Plane>(plane), plane == kScales ? args.scale_count : 1,
         plane == kScales ? args.scale_size : 4);
  }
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
    copier.copy(call.source_row(visit, kData), call.rows.of[kData].data, call.rows.of[kData].row_step, [&] {
      if (args.scale_count == 0) return find_rows(call, visit, visits[index]);
      LaneRows rows{};
      bool found = false;
      pull_scales(args, visit, [&] {
        if (!found) rows = find_rows(call, visit, visits[index]);
        found = true;
        return rows;
      });
      return rows;
    });
  }
}

// Bytes of 0xff make a NaN of every float, of any width.
__device__ void fill_rows(const DispatchCall& call, std::int64_t first, int end, int stride,
                          std::uint8_t byte) {
  const auto fill = [byte](Row row, int count, int size) {
    for (int i = lane_index(); i < count; i += kWarp) store_entry(row, i, size, byte * 0x01010101U);
  };
  for (std::int64_t row = first; row < end; row += stride) {
    for (int plane = 0; plane < kPlanes; ++plane)
      fill(call.rows.of[plane].row(row), call.shape.count[plane], size_of(call.shape.dtype[plane]));
    if (call.row_weights) fill(call.row_weights.row(row), 1, 4);
  }
}

// Blocks share out the groups, and a block's warps the rows of a gap.
__device__ void clear_gaps(const DispatchCall& call, int warps) {
  if (call.route.header().align == 1) return;
  for (int group = static_cast<int>(blockIdx.x); group < call.at.groups();
       group += static_cast<int>(gridDim.x)) {
    const Gap gap = gap_after(call.route, group, call.capacity);
    fill_rows(call, std::int64_t{gap.begin} + warp_index(), gap.end, warps, 0);
  }
}

__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    dispatch_receive(const __grid_constant__ ReceiveArgs args) {
  await_previous_kernel();
  const DispatchCall& call = args.call;
  const WarpShare share(warp_index(), args.copy.warps);
  if (call.at.stopped()) return fill_rows(call, share.first, call.capacity, share.stride, 0xff);
  pull_tokens(args, share);
  clear_gaps(call, args.copy.warps);
  // The peers wait only for the reads.
  announce_when_done(call.at, kOutbox, Flag::kOffered);
  if (lane_index() == 0) await_stores_read();
}

const Kernel kReceive(dispatch_receive);

}  // namespace

void receive(const Queue& queue, const DispatchCall& call) {
  const bool aligned = call.rows.of[kData].aligned() && (!call.at.local() || call.x.of[kData].aligned());
  const int blocks = std::clamp(call.capacity, 1, queue.sms);
  CopyPlan copy(call.shape, aligned, queue.hopper, kMostWarps, queue.shared_bytes);
  if (copy.stage_bytes > 0) {
    const int enough = kBytesInFlight / (call.at.neighbours * blocks) / copy.stage_bytes;
    copy.warps = std::min(copy.warps, std::max(enough, kLeastWarps));
  }
  copy.stores = Keep::kBriefly;
  const int scale_bytes = call.shape.bytes(kScales);
  const int scale_size = call.rows.of[kScales].column_step == 1 && call.rows.of[kScales].row_step % 4 == 0 &&
                                 scale_bytes % 4 == 0
                             ? 4
                             : size_of(call.shape.dtype[kScales]);
  // Over half of the shared memory, so that each block gets an SM, and its bandwidth, to itself.
  const Grid grid{blocks, copy.warps * kWarp, std::max(copy.shared_bytes(), queue.shared_bytes / 2 + 1024)};
  kReceive.launch(queue, grid, {call, copy, scale_bytes / scale_size, scale_size});
}

}  // namespace tokenyard::gpu
