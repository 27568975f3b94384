// A task of internode/tasks.h as a kernel of its own.
#include <algorithm>

#include "exchange/cuda/relay.cuh"
#include "exchange/cuda/relay.h"

namespace tokenyard::gpu {
namespace {

using internode::RowTask;
using internode::Task;

constexpr int kTaskThreads = 256;
constexpr int kRowThreads = 384;  // More would leave a sum too few registers.

template <class Step>
struct Args {
  Step step;
  internode::Job job;
};

template <class Step, int kThreads>
__global__ void __launch_bounds__(kThreads, 1) relay_task(const __grid_constant__ Args<Step> args) {
  await_previous_kernel();
  run_task<kThreads>(args.step, args.job);
}

const Kernel kTask(relay_task<Task, kTaskThreads>);
const Kernel kRowTask(relay_task<RowTask, kRowThreads>);

}  // namespace

void launch(const Queue& queue, Task task, const internode::Job& job) {
  const int parts = parts_of(task, job.staging);
  if (parts > 0) kTask.launch(queue, {std::min(parts, queue.sms), kTaskThreads}, {task, job});
}

void launch(const Queue& queue, RowTask task, const internode::Job& job) {
  const std::int64_t most_rows = std::int64_t{parts_of(task, job.staging)} * job.max_tokens;
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(most_rows, 4), queue.sms));
  if (blocks > 0) kRowTask.launch(queue, {blocks, kRowThreads}, {task, job});
}

}  // namespace tokenyard::gpu
