// The kernels of internode/tasks.h. A block takes one part of a Task, and in a CopyTask a warp copies a row.
#include <algorithm>

#include "exchange/cuda/block_threads.cuh"
#include "exchange/cuda/relay.h"
#include "exchange/cuda/row_copier.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kTaskThreads = 256;
constexpr int kCopyWarps = 16;

template <class Step>
struct Args {
  internode::Job job;
  Step step;
};

__global__ void __launch_bounds__(kTaskThreads, 1)
    relay_task(const __grid_constant__ Args<internode::Task> args) {
  await_previous_kernel();
  const int parts = parts_of(args.step, args.job.staging);
  for (int part = static_cast<int>(blockIdx.x); part < parts; part += static_cast<int>(gridDim.x)) {
    BlockThreads<kTaskThreads> threads;
    run_part(args.step, threads, args.job, part);
  }
}

struct WarpCopier {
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

__global__ void __launch_bounds__(kCopyWarps* kWarp, 1)
    relay_copy(const __grid_constant__ Args<internode::CopyTask> args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kCopyWarps);
  const int parts = parts_of(args.step, args.job.staging);
  const int warps_each = max(share.stride / parts, 1);
  for (auto item = static_cast<int>(share.first); item < parts * warps_each; item += share.stride)
    run_part(args.step, WarpCopier{args.job.row_bytes, item / parts, warps_each}, args.job, item % parts);
}

const Kernel kTask(relay_task);
const Kernel kCopy(relay_copy);

}  // namespace

void launch(const Queue& queue, internode::Task task, const internode::Job& job) {
  const int parts = parts_of(task, job.staging);
  if (parts > 0) kTask.launch(queue, {std::min(parts, queue.sms), kTaskThreads}, {job, task});
}

void launch(const Queue& queue, internode::CopyTask task, const internode::Job& job) {
  const std::int64_t most_rows = std::int64_t{parts_of(task, job.staging)} * job.at.shape().max_tokens;
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(most_rows, 4), queue.sms));
  if (blocks > 0) kCopy.launch(queue, {blocks, kCopyWarps * kWarp}, {job, task});
}

}  // namespace tokenyard::gpu
