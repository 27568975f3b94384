// The kernels behind gemm/common/layout.h.
#include <algorithm>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/common/cuda/padding.cuh"
#include "gemm/common/layout.h"

namespace tokenyard::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kRunLanes = 8;  // They search a run's last block together.
constexpr int kPaddingWarps = 8;

struct SearchArgs {
  RunSearch search;
  bool whole_device;
};

// Any block may turn out to be the last of a run, whose other indices are then needed too.
__device__ void prefetch_block(const RunSearch& search, int block) {
  constexpr int kLineRows = 32;
  const int length = min(min(search.block, 4 * kLineRows), search.rows - block * search.block);
  for (int row = kLineRows; row < length; row += kLineRows)
    prefetch_to_l2(search.indices.from(block * search.block + row).data);
}

// `last_blocks` has the last block of each of `count` runs.
__device__ void find_ends(const RunSearch& search, const int* last_blocks, int count, Run* runs) {
  const int thread = static_cast<int>(threadIdx.x);
  for (int first = 0; first < count; first += static_cast<int>(blockDim.x) / kRunLanes) {
    const int run = first + thread / kRunLanes;
    int end = run < count ? search.end_of(last_blocks[run], thread % kRunLanes, kRunLanes) : 0;
    for (int distance = 1; distance < kRunLanes; distance *= 2)
      end = max(end, __shfl_xor_sync(kAllLanes, end, distance));
    if (run < count && thread % kRunLanes == 0) runs[run].end = end;
  }
}

// One block of threads, each with a block of rows at a time. A run's number is that of the runs ended before.
__global__ void __launch_bounds__(kMaxThreads, 1) search_runs(const __grid_constant__ SearchArgs args) {
  __shared__ int warp_ends[kMaxThreads / kWarp];
  __shared__ int last_blocks[kMaxThreads];
  const RunSearch& search = args.search;
  const int lane = lane_index();
  const int warp = warp_index();
  const int threads = static_cast<int>(blockDim.x);
  await_previous_kernel();
  if (args.whole_device) let_next_kernel_start();
  int found = 0;
  for (std::int64_t first = 0; first < search.blocks; first += threads) {
    const int block = static_cast<int>(std::min<std::int64_t>(first + threadIdx.x, search.blocks));
    if (block < search.blocks) prefetch_block(search, block);
    const int group = search.group_of(block);
    const int previous = search.group_of(block - 1);
    const int next = search.group_of(block + 1);
    const bool ends = group >= 0 && group != next;
    const unsigned last_lanes = __ballot_sync(kAllLanes, ends);
    if (lane == 0) warp_ends[warp] = __popc(last_lanes);
    __syncthreads();
    const int of_warp = lane < threads / kWarp ? warp_ends[lane] : 0;
    const int ended = static_cast<int>(__reduce_add_sync(kAllLanes, of_warp));
    const int run = static_cast<int>(__reduce_add_sync(kAllLanes, lane < warp ? of_warp : 0)) +
                    __popc(last_lanes & ((1U << lane) - 1));
    Run* runs = search.table->runs() + found;
    if (group >= 0 && group != previous) {
      runs[run].start = block * search.block;
      runs[run].group = group;
    }
    if (ends) last_blocks[run] = block;
    __syncthreads();
    find_ends(search, last_blocks, ended, runs);
    found += ended;
  }
  if (threadIdx.x == 0) *search.table = {found, 0};
}

__global__ void __launch_bounds__(kWarp, 1) write_groups(const __grid_constant__ GroupWriter writer) {
  await_previous_kernel();
  unsigned before = 0;
  for (int first = 0; first < writer.list.groups; first += kWarp) {
    const int entry = first + lane_index();
    const RowSpan span = entry < writer.list.groups ? writer.read(entry) : RowSpan{};
    const unsigned through = before + inclusive_warp_sum<unsigned>(span.count);
    if (entry < writer.list.groups) writer.write(entry, span, through - span.count);
    before = __shfl_sync(kAllLanes, through, kWarp - 1);
  }
}

struct PaddingArgs {
  SpanList list;
  EpilogueArgs epilogue;
};

__global__ void __launch_bounds__(kPaddingWarps* kWarp, 1)
    zero_rows(const __grid_constant__ PaddingArgs args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kPaddingWarps);
  zero_padding_rows(args.list, args.epilogue, static_cast<int>(share.first), share.stride);
}

const Kernel kSearch(search_runs);
const Kernel kList(write_groups);
const Kernel kZero(zero_rows);

}  // namespace

void find_runs(const RunSearch& search, Device device, const Context& context) {
  const Queue queue(device, context);
  const int threads = std::max(search.blocks, std::min(search.blocks, search.groups) * kRunLanes);
  kSearch.launch(queue, {1, round_up(std::min(threads, kMaxThreads), kWarp)}, {search, queue.whole_device});
}

void list_groups(const GroupWriter& writer, Device device, const Context& context) {
  kList.launch(Queue(device, context), {}, writer);
}

void zero_padding(const GemmProblem& problem, const Context& context) {
  const Tensor& out = problem.out.data;
  const Queue queue(out.device, context);
  kZero.launch(queue, {queue.sms, kPaddingWarps * kWarp},
               {{problem.groups, out.shape[0]}, EpilogueArgs(problem)});
}

}  // namespace tokenyard::gpu
