// A warp reads a row once into its stage of shared memory, and writes it from there to any number of places.
// A block has as many warps as it has room for stages, so its warps together are a deep TMA pipeline.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/matrix.h"
#include "exchange/cuda/bulk.cuh"

namespace tokenyard::gpu {

struct CopyPlan {
  static constexpr int kMaxStageBytes = 16 * 1024;  // Wider rows go in equal pieces.

  int row_bytes = 0;
  int stage_bytes = 0;  // 0 if TMA cannot take these rows, which then go element by element.
  int warps = 0;

  CopyPlan(int width, bool aligned, int most_warps, int shared_bytes)
      : row_bytes(width * 2), warps(most_warps) {
    if (!aligned || row_bytes % 16 != 0) return;
    stage_bytes = round_up(ceil_div(row_bytes, ceil_div(row_bytes, kMaxStageBytes)), 128);
    warps = std::min(warps, shared_bytes / (stage_bytes + 8));
  }

  TY_HD int shared_bytes() const { return warps * (stage_bytes + 8); }
};

// The rows that a lane wants written. Negative ones are skipped.
struct LaneRows {
  int index[kSlotsPerLane];
};

class RowCopier {
 public:
  __device__ RowCopier(const CopyPlan& plan, int warp)
      : plan_(plan),
        stage_(shared_memory() + warp * plan.stage_bytes),
        barrier_(reinterpret_cast<std::uint64_t*>(shared_memory() + plan.warps * plan.stage_bytes) + warp) {
    if (lane_index() == 0) init_barrier(barrier_);
    __syncwarp();
  }

  // Copies `from` to dense rows of `to`. `find_rows()` gives LaneRows, and runs while the load is in flight.
  template <class FindRows>
  __device__ void copy(Row from, std::byte* to, std::int64_t row_step, FindRows find_rows) {
    if (plan_.stage_bytes == 0) {
      for_each_row(find_rows(), [&](int row) {
        auto* elements = reinterpret_cast<std::uint16_t*>(to + row * row_step);
        for (int i = lane_index(); i < plan_.row_bytes / 2; i += kWarp)
          elements[i] = from.at<std::uint16_t>(i);
      });
      return;
    }
    LaneRows rows{};
    for (int offset = 0; offset < plan_.row_bytes; offset += plan_.stage_bytes) {
      const std::uint32_t bytes = min(plan_.stage_bytes, plan_.row_bytes - offset);
      if (lane_index() == 0) {
        cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
        bulk_load(stage_, from.data + offset, bytes, barrier_);
      }
      __syncwarp();
      if (offset == 0) rows = find_rows();
      await_load(barrier_, parity_);
      parity_ ^= 1;
      for_each_row(rows, [&](int row) {
        if (lane_index() != 0) return;
        cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared,
                                 to + row * row_step + offset, stage_, bytes);
      });
      if (lane_index() == 0) cuda::ptx::cp_async_bulk_commit_group();
    }
  }

  // The stores must have completed, not merely left shared memory, before a flag vouches for them.
  __device__ static void finish() {
    if (lane_index() == 0) {
      cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
      cuda::ptx::fence_proxy_async();
    }
    __syncwarp();
  }

 private:
  template <class Body>
  __device__ static void for_each_row(const LaneRows& rows, Body body) {
#pragma unroll
    for (const int row : rows.index) {
      for (unsigned lanes = __ballot_sync(kAllLanes, row >= 0); lanes != 0; lanes &= lanes - 1) {
        body(__shfl_sync(kAllLanes, row, lowest_bit(lanes)));
      }
    }
  }

  const CopyPlan& plan_;
  std::byte* stage_;
  std::uint64_t* barrier_;
  std::uint32_t parity_ = 0;
};

}  // namespace tokenyard::gpu
