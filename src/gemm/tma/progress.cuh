// Lets the second of two GEMMs start on its first groups while the first GEMM is still at its last.
//
// Under programmatic dependent launch, a secondary's block starts as soon as a primary's block leaves its SM.
// The primary counts what it has stored of its first few groups. A secondary's tile looks at that count once,
// and if it is not complete, waits for the whole primary. So no block ever spins on another.
#pragma once

#include <cuda/atomic>

#include "core/cuda/device.cuh"
#include "gemm/common/tiles.h"

namespace tokenyard::tma {

// Each of a primary's consumer warps calls it, after its part of a tile's stores.
template <class Args>
__device__ void report_progress(const Args& args, const Tile& tile) {
  if (tile.first_row >= args.progress.reported_rows) return;
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
  __syncwarp();
  // Release: a secondary that reads a complete count also sees the rows. Not a branch, which would make ptxas
  // think that the warp diverges, and keep the main loop's addresses out of uniform registers.
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p red.release.gpu.global.add.u32 [%0], %1; }" ::"l"(
                   args.progress.counts + tile.group),
               "r"(tile.rows), "r"(gpu::lane_index())
               : "memory");
  __syncwarp();
}

// Each of a kernel's producer warps has one, and passes it before it loads a tile's rows or their scales.
class RowsGate {
 public:
  template <class Args>
  __device__ void pass(const Args& args, const Tile& tile) {
    if (open_) return;
    if (args.progress.a_row != 0) {
      const unsigned complete = args.list.span(tile.group).count * args.progress.a_row;
      const unsigned count =
          cuda::atomic_ref<unsigned, cuda::thread_scope_device>(args.progress.counts[tile.group])
              .load(cuda::memory_order_acquire);
      asm volatile("fence.proxy.async.global;" ::: "memory");
      if (__all_sync(gpu::kAllLanes, count == complete) != 0) return;
    }
    gpu::await_previous_kernel();
    // Earlier tiles' scales may have brought this one's into L1 before they were written.
    if (args.progress.a_row != 0) __threadfence();
    open_ = true;
  }

 private:
  bool open_ = false;
};

}  // namespace tokenyard::tma
