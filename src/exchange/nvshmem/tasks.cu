// The kernel that runs a TaskList. It is part of the NVSHMEM plug-in.
#include <cooperative_groups.h>

#include "exchange/cuda/dispatch_rows.cuh"
#include "exchange/cuda/relay.cuh"
#include "exchange/cuda/slot_planner.cuh"
#include "exchange/internode/message_parts.h"
#include "exchange/nvshmem/task_list.h"
#include "formats/cuda/row_quantizer.cuh"

namespace tokenyard::nvshmem {
namespace {

using gpu::kWarp;
using Planner = gpu::SlotPlanner<kThreads / kWarp>;

__device__ void fill_outbox(const DispatchCall& call) {
  if (call.at.stopped()) return;
  const ExpertMap expert_map = call.at.expert_map();
  const int blocks = static_cast<int>(gridDim.x);
  Planner(call, expert_map, gpu::shared_memory()).plan_run(round_up(ceil_div(call.tokens, blocks), 8));
  // From the last block backwards, since with few tokens those have no run.
  const int lane = (blocks - 1 - static_cast<int>(blockIdx.x)) * kThreads + static_cast<int>(threadIdx.x);
  publish_weights(call, lane, blocks * kThreads);
  plan_expected_sums(call, expert_map, lane, blocks * kThreads);
  __syncwarp();

  const WindowView box = call.at.own_box();
  const gpu::WarpShare share(gpu::warp_index(), kThreads / kWarp);
  if (call.quantize.format != Format::kPlain)
    return gpu::RowQuantizer(call.quantize, box.row(0)).quantize_rows(call.tokens, share);
  const Matrix& x = call.x.of[kData];
  const int bytes = call.shape.bytes(kData), size = size_of(call.shape.dtype[kData]);
  for (std::int64_t index = share.first; index < call.tokens; index += share.stride) {
    const int token = static_cast<int>(index);
    const auto to_outbox = [&](auto store) { store(Row{box.outbox(token), size}); };
    if (x.aligned() && bytes % 16 == 0) {
      gpu::copy_batches<8>(
          bytes / 16, [&](int i) { return reinterpret_cast<const uint4*>(x.row(token).data)[i]; },
          [](Row to, int i, uint4 bits) { reinterpret_cast<uint4*>(to.data)[i] = bits; }, to_outbox);
    } else {
      gpu::copy_entries(x.row(token), bytes / size, size, to_outbox);
    }
    gpu::send_scales(call, token);
  }
}

// A block takes one channel of a message at a time.
__device__ void move_messages(const TaskList& list, bool sending) {
  const internode::Job& job = list.job;
  // The first thread of each block waits for the peers.
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == kThreads - 1) mark_transfer(list.link);
  const bool outgoing = sending == (job.box() == kOutbox);
  const int messages = outgoing ? job.staging.remote_hosts : job.staging.relay_windows;
  for (int item = static_cast<int>(blockIdx.x); item < messages * list.link.count;
       item += static_cast<int>(gridDim.x)) {
    const int index = item / list.link.count, channel = item % list.link.count;
    const int peer = job.partner(outgoing, index);
    const Parts parts =
        parts_of(job, outgoing ? job.outgoing(index) : job.incoming(index), peer, fullest_header(job));
    __syncwarp();
    sending ? send(list.link, peer, parts, channel) : receive(list.link, peer, parts, channel);
  }
}

__global__ void __launch_bounds__(kThreads, 1) relay_tasks(const __grid_constant__ TaskList list) {
  for (int index = 0; index < list.count; ++index) {
    const Step step = list.steps[index];
    if (step.kind == Step::Kind::kTask) {
      gpu::run_task<kThreads>(step.task, list.job);
    } else if (step.kind == Step::Kind::kRowTask) {
      gpu::run_task<kThreads>(step.row_task, list.job);
    } else if (step.kind == Step::Kind::kFillOutbox) {
      fill_outbox(list.dispatch);
    } else {
      move_messages(list, step.kind == Step::Kind::kSend);
    }
    if (index + 1 < list.count) cooperative_groups::this_grid().sync();
  }
}

}  // namespace

cudaError_t launch(const void* argument, int blocks, cudaStream_t stream) {
  const TaskList& list = *static_cast<const TaskList*>(argument);
  void* arguments = const_cast<void*>(argument);
  return cudaLaunchCooperativeKernel(kernel(), blocks, kThreads, &arguments,
                                     Planner::shared_bytes(list.job.at.shape()), stream);
}

const void* kernel() { return reinterpret_cast<const void*>(relay_tasks); }

}  // namespace tokenyard::nvshmem
