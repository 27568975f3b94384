// A thread takes a weight row. This runs once, as a model loads.
#include "core/cuda/device.cuh"
#include "gemm/common/repack_job.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) repack_rows(const __grid_constant__ RepackJob job) {
  await_previous_kernel();
  const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t row = blockIdx.x * kThreads + threadIdx.x; row < job.rows(); row += stride) job.run(row);
}

const Kernel kRepack(repack_rows);

}  // namespace

bool run(RepackJob job, bool repacks, Device device, const Context& context) {
  const OnDevice on(device);
  const Queue queue(device, context);
  const Grid grid{2 * queue.sms, kThreads};
  if (!repacks) {
    kRepack.launch(queue, grid, job);
    return true;
  }
  const Tensor flag = context.allocate({1}, DType::kInt32, device);
  job.inexact = flag.as<int>();
  check(cudaMemsetAsync(flag.data, 0, sizeof(int), queue.stream), "cudaMemsetAsync");
  kRepack.launch(queue, grid, job);
  int inexact = 0;
  check(cudaMemcpyAsync(&inexact, flag.data, sizeof(int), cudaMemcpyDeviceToHost, queue.stream),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(queue.stream), "Repacking weights");
  return inexact == 0;
}

}  // namespace tokenyard::gpu
