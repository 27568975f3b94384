// Hopper's weight gradient. A block sums one tile of the result over all its group's rows, so nothing is
// reduced between blocks. One warp loads, and two warpgroups take 64 lines of the tile each.
//
// A stage has 64 rows, in panels of 64 columns: two of the left operand, then four of the right. wgmma reads
// both as they lie. A cluster's blocks take tiles one below the other, and share the right operand.
#include "gemm/sm90/wgmma.cuh"
// After wgmma.cuh, which configures CuTe.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>

#include "gemm/sm90/loader.cuh"
#include "gemm/sm90/tensor_map.h"

namespace tokenyard::sm90 {
namespace {

constexpr int kConsumers = 2;
constexpr int kTileLines = kConsumers * kFixedRows;
constexpr int kTileColumns = 256;
constexpr int kDepth = 64;
constexpr int kPanel = 64;
constexpr int kPanelBytes = kDepth * kLineBytes;
constexpr int kRightPanels = kTileColumns / kPanel;

// A warp's results leave in patches of 16 lines, and it has room for two.
constexpr int kPatchLines = 16;
constexpr int kPatchBytes = kPatchLines * kLineBytes;

struct WgradArgs {
  // As Ring takes them.
  static constexpr int stages = 4;
  static constexpr int stage_bytes = (kConsumers + kRightPanels) * kPanelBytes;
  static constexpr int first_stage = kConsumers * kWarpgroup / gpu::kWarp * 2 * kPatchBytes;
  Tiling tiling;

  gpu::GroupList list;
  int tiles;  // Of a group, in clusters.
  bool float_out;
  bool accumulate;
  CUtensorMap left, right, out;
};
static_assert(WgradArgs::first_stage + WgradArgs::stages * WgradArgs::stage_bytes <= kBufferBytes);

using Sums = float[kTileColumns / 2];

// The first step has the odd rows, with zeros before them. An empty group has one step, all zeros.
struct Work {
  int group;
  int line;
  int column;
  int first_row;
  int steps;
  int zeros;
};

__device__ int member_of(const WgradArgs& args) {
  return static_cast<int>(blockIdx.x) & (args.tiling.cluster - 1);
}

// A group's tiles all take the same time, so dealing them in turn keeps the blocks together.
template <class Body>
__device__ __forceinline__ void for_each_work(const WgradArgs& args, Body body) {
  const int cluster = args.tiling.cluster;
  const int clusters = static_cast<int>(gridDim.x) >> (cluster - 1);
  int tile = static_cast<int>(blockIdx.x) >> (cluster - 1);
  for (int group = 0;; tile += clusters) {
    group += tile / args.tiles;
    tile %= args.tiles;
    if (group >= args.list.groups) break;
    const gpu::RowSpan rows = args.list.span(group);
    const int count = __shfl_sync(gpu::kAllLanes, rows.count, 0);
    if (count == 0 && args.accumulate) continue;
    body(Work{group, (tile / args.tiling.columns * cluster + member_of(args)) * kTileLines,
              tile % args.tiling.columns * kTileColumns, count == 0 ? 0 : rows.start,
              max(ceil_div(count, kDepth), 1), count == 0 ? kDepth : -count & (kDepth - 1)});
  }
}

// See window_map for the coordinates.
__device__ void load_stage(const WgradArgs& args, const Work& work, int step, const Ring<WgradArgs>& ring) {
  const int skipped = step == 0 ? -work.zeros : 0;
  const int row = step == 0 ? work.first_row : work.first_row + (step * kDepth - work.zeros);
  std::byte* to = &gpu::in_shared<std::byte>(ring.operands());
  ring.full().arrive_and_expect_tx(WgradArgs::stage_bytes);
#pragma unroll
  for (int panel = 0; panel < kConsumers; ++panel, to += kPanelBytes)
    cute::SM90_TMA_LOAD_3D::copy(&args.left, ring.barrier(), kKeep, to, work.line + panel * kPanel, skipped,
                                 row);
#pragma unroll
  for (int panel = 0; panel < kRightPanels; ++panel, to += kPanelBytes) {
    const int column = work.column + panel * kPanel;
    if (args.tiling.cluster == 1) {
      cute::SM90_TMA_LOAD_3D::copy(&args.right, ring.barrier(), kKeep, to, column, skipped, row);
    } else if (panel % 2 == member_of(args)) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&args.right, ring.barrier(), kBothBlocks, kKeep, to, column,
                                             skipped, row);
    }
  }
}

__device__ void load(const WgradArgs& args) {
  Ring ring(args);
  for_each_work(args, [&](const Work& work) {
    for (int step = 0; step < work.steps; ++step, ring.advance()) {
      ring.await_empty();
      if (cute::elect_one_sync()) load_stage(args, work, step, ring);
      __syncwarp();
    }
  });
  // Stay until every stage is released: the other block's warps arrive on barriers in here.
  for (int stage = 0; stage < WgradArgs::stages; ++stage, ring.advance()) ring.await_empty();
}

template <DType kType>
__device__ __forceinline__ void multiply(Ring<WgradArgs>& ring, const Work& work, int consumer, Sums& sums) {
  using Mma = Wgmma<Element<kType>, kTileColumns, gmma::Major::MN, gmma::Major::MN>;
  const auto issue = [&](int k, bool fresh) {
    const std::uint32_t lines = ring.operands() + k * kLineBytes;
    Mma::from_shared(sums, descriptor(lines + consumer * kPanelBytes),
                     descriptor(lines + kConsumers * kPanelBytes, kPanelBytes), fresh);
  };
  Mma::pin(sums);
  ring.await_full();
  const int first = min(work.zeros / 16 * 16, kDepth - 16);
#pragma unroll 1
  for (int k = first; k < kDepth; k += 16) {
    cute::warpgroup_arrive();
    issue(k, k == first);
    cute::warpgroup_commit_batch();
  }
#pragma unroll 1
  for (int step = 1; step < work.steps; ++step) {
    const int previous = ring.stage();
    ring.advance();
    ring.await_full();
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) issue(k, false);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    ring.release(previous);
  }
  cute::warpgroup_wait<0>();
  Mma::pin(sums);
  ring.release(ring.stage());
  ring.advance();
}

// Sends a warp's sums, kColumns at a time. stage(sums, patch) writes them. TMA cuts them at the result's
// edges.
template <int kColumns, class Stage>
__device__ __forceinline__ void store_patches(const WgradArgs& args, const Work& work, int warp,
                                              const Sums& sums, Stage stage) {
#pragma unroll
  for (int first = 0; first < kTileColumns; first += kColumns) {
    std::byte* patch = storage().buffers + (warp * 2 + first / kColumns % 2) * kPatchBytes;
    if (gpu::lane_index() == 0) cute::tma_store_wait<1>();
    __syncwarp();
    stage(&sums[first / 2], patch);
    cute::tma_store_fence();
    __syncwarp();
    if (gpu::lane_index() != 0) continue;
    const int line = work.line + warp * kPatchLines;
    // Each element is added to once, so the sum's order is fixed.
    if (args.accumulate) {
      cute::SM90_TMA_REDUCE_ADD_3D::copy(&args.out, patch, work.column + first, line, work.group);
    } else {
      cute::SM90_TMA_STORE_3D::copy(&args.out, patch, work.column + first, line, work.group);
    }
    cute::tma_store_arrive();
  }
}

template <DType kType>
__device__ __forceinline__ void store(const WgradArgs& args, const Work& work, int warp, const Sums& sums) {
  const int lane = gpu::lane_index();
  if (args.float_out) {
    return store_patches<32>(args, work, warp, sums, [&](const float* from, std::byte* patch) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        std::byte* to = patch + gpu::swizzled(i % 2 * 8 + lane / 4, i / 2 * 2 + lane / 2 % 2) + lane % 2 * 8;
        *reinterpret_cast<float2*>(to) = {from[2 * i], from[2 * i + 1]};
      }
    });
  }
  store_patches<64>(args, work, warp, sums, [&](const float* from, std::byte* patch) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int offset) {
        return gpu::pack<kType>(from[8 * i + offset], from[8 * i + offset + 1]);
      };
      auto& to = *reinterpret_cast<cute::uint128_t*>(patch + gpu::swizzled(lane % 16, 2 * i + lane / 16));
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6), to);
    }
  });
}

template <DType kType>
__global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)
    wgrad(const __grid_constant__ WgradArgs args) {
  constexpr int kGroupWarps = kWarpgroup / gpu::kWarp;
  const int warp = gpu::warp_index() - kGroupWarps;  // Among the consumers'.
  if (warp == 0) init_barriers(args, 1, kConsumers);
  if (args.tiling.cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();
  gpu::await_previous_kernel();

  if (warp < 0) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == -kGroupWarps) load(args);
    return;
  }
  cutlass::arch::warpgroup_reg_alloc<224>();
  Ring ring(args);
  Sums sums = {};
  for_each_work(args, [&](const Work& work) {
    multiply<kType>(ring, work, warp / kGroupWarps, sums);
    store<kType>(args, work, warp, sums);
  });
  // Shared memory must outlive the stores that read it.
  if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
}

const gpu::Kernel kForBFloat16(wgrad<DType::kBFloat16>);
const gpu::Kernel kForFloat16(wgrad<DType::kFloat16>);

// Rows have two coordinates, i and j, and row i + j is meant. A negative i lies outside the map, so a box
// that starts at (-z, j) has z rows of zeros and then the rows from j on. So no row of another group is ever
// read.
CUtensorMap window_map(const Tensor& rows) {
  return tensor_map(
      rows, Fetch::kWide,
      {{rows.shape[1], 1, kPanel}, {kDepth, rows.strides[0], kDepth}, {rows.shape[0], rows.strides[0], 1}});
}

}  // namespace

bool takes(const WgradProblem& problem) {
  // The stride of a single row may be anything. Adding in 16 bits would round twice.
  return problem.left.shape[0] > 1 && gpu::has_lines(problem.out, 2) &&
         (!problem.accumulate || problem.out.dtype == DType::kFloat32);
}

void run(const WgradProblem& problem, const gpu::Queue& queue) {
  const Tensor& out = problem.out;
  const int down = ceil_div(static_cast<int>(out.shape[1]), kTileLines);
  const int across = ceil_div(static_cast<int>(out.shape[2]), kTileColumns);
  const int cluster = down > 1 && queue.sms > 1 ? 2 : 1;
  const WgradArgs args{.tiling = {kTileLines, across, cluster},
                       .list = {problem.groups, problem.left.shape[0]},
                       .tiles = ceil_div(down, cluster) * across,
                       .float_out = out.dtype == DType::kFloat32,
                       .accumulate = problem.accumulate,
                       .left = window_map(problem.left),
                       .right = window_map(problem.right),
                       .out = tensor_map(out, Fetch::kWide,
                                         {{out.shape[2], 1, kLineBytes / size_of(out.dtype)},
                                          {out.shape[1], out.strides[1], kPatchLines},
                                          {out.shape[0], out.strides[0], 1}})};
  (problem.left.dtype == DType::kBFloat16 ? kForBFloat16 : kForFloat16)
      .launch(queue, {queue.sms / cluster * cluster, (1 + kConsumers) * kWarpgroup, kSharedBytes, cluster},
              args);
}

}  // namespace tokenyard::sm90
