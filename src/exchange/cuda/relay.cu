// The kernels of relay/steps.h. A block takes a part of a chore, and a warp moves a row.
#include <algorithm>

#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/relay.h"
#include "exchange/cuda/row_copier.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kChoreThreads = 256;
constexpr int kMoveWarps = 16;

template <class Step>
struct Args {
  relay::Job job;
  Step step;
};

__global__ void __launch_bounds__(kChoreThreads, 1)
    relay_chore(const __grid_constant__ Args<relay::Chore> args) {
  await_previous_kernel();
  const int parts = parts_of(args.step, args.job.depot);
  for (int part = static_cast<int>(blockIdx.x); part < parts; part += static_cast<int>(gridDim.x)) {
    BlockTeam<kChoreThreads> team;
    run_part(args.step, team, args.job, part);
  }
}

struct WarpMover {
  int row_bytes;
  int first;
  int stride;

  __device__ bool leads() const { return lane_index() == 0; }

  __device__ void copy(std::byte* to, const std::byte* from) const {
    copy_batches<8>(
        row_bytes / 16, [&](int i) { return reinterpret_cast<const uint4*>(from)[i]; },
        [](Row row, int i, uint4 bits) { reinterpret_cast<uint4*>(row.data)[i] = bits; },
        [&](auto store) { store(Row{to, 16}); });
  }

  template <class Body>
  __device__ void for_each(int begin, int end, Body body) const {
    for (std::int64_t index = std::int64_t{begin} + first; index < end; index += stride)
      body(static_cast<int>(index));
  }
};

__global__ void __launch_bounds__(kMoveWarps* kWarp, 1)
    relay_move(const __grid_constant__ Args<relay::Move> args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kMoveWarps);
  const int parts = parts_of(args.step, args.job.depot);
  const int warps_each = max(share.stride / parts, 1);
  for (auto item = static_cast<int>(share.first); item < parts * warps_each; item += share.stride)
    run_part(args.step, WarpMover{args.job.row_bytes, item / parts, warps_each}, args.job, item % parts);
}

const Kernel kChore(relay_chore);
const Kernel kMove(relay_move);

}  // namespace

void launch(const Queue& queue, relay::Chore chore, const relay::Job& job) {
  const int parts = parts_of(chore, job.depot);
  if (parts > 0) kChore.launch(queue, {std::min(parts, queue.sms), kChoreThreads}, {job, chore});
}

void launch(const Queue& queue, relay::Move move, const relay::Job& job) {
  const std::int64_t most_rows = std::int64_t{parts_of(move, job.depot)} * job.at.shape().max_tokens;
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(most_rows, 4), queue.sms));
  if (blocks > 0) kMove.launch(queue, {blocks, kMoveWarps * kWarp}, {job, move});
}

}  // namespace tokenyard::gpu
