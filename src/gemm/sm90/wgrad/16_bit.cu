// The weight gradient of 16-bit operands. A stage has 64 rows, in panels of 64 columns: two of the left
// operand, then four of the right. wgmma reads both as they lie.
#include "gemm/sm90/wgrad/kernel.cuh"

namespace tokenyard::sm90::wgrad {
namespace {

constexpr int kTileK = k16BitTileK;
constexpr int kPanel = 64;
constexpr int kPanelBytes = kTileK * kLineBytes;
constexpr int kRightPanels = kTileColumns / kPanel;

struct Args16Bit : WgradArgs {
  static constexpr int kStagingBuffers = 2;
  static constexpr int first_stage = staging_bytes(kStagingBuffers);
  static constexpr int stages = k16BitStages;
  static constexpr int stage_bytes = (kConsumers + kRightPanels) * kPanelBytes;
  CUtensorMap left, right;
  GatherArgs gather;  // In place of `left`.
};

// The first step has the odd rows, with zeros before them. An empty group has one step, all zeros.
// Gathered rows cannot be multicast, so they are always the left operand.
template <DType kType, bool kGathers>
struct LoopDirect {
  using Args = Args16Bit;
  static constexpr int kGatheringWarps = kGathers ? kTileK / gpu::kWarp : 0;

  static constexpr bool kHoldsResults = true;

  __device__ static int steps(const Args& /*args*/, const WgradTile& tile) {
    return max(ceil_div(tile.rows.count, kTileK), 1);
  }
  __device__ static int zeros(const WgradTile& tile) {
    return tile.rows.count == 0 ? kTileK : -tile.rows.count & (kTileK - 1);
  }

  // See zero_filling_map for the coordinates.
  __device__ static void load_stage(const Args& args, const WgradTile& tile, int step,
                                    const Pipeline<Args>& pipeline) {
    const int skipped = step == 0 ? -zeros(tile) : 0;
    const int row =
        tile.rows.count == 0 ? 0 : tile.rows.start + (step == 0 ? 0 : step * kTileK - zeros(tile));
    std::byte* to = &gpu::in_shared<std::byte>(pipeline.operands());
    pipeline.full().arrive_and_expect_tx(kGathers ? kRightPanels * kPanelBytes : Args::stage_bytes);
#pragma unroll
    for (int panel = 0; panel < kConsumers; ++panel, to += kPanelBytes) {
      if constexpr (!kGathers)
        cute::SM90_TMA_LOAD_3D::copy(&args.left, pipeline.barrier(), kEvictNormal, to,
                                     tile.line + panel * kPanel, skipped, row);
    }
#pragma unroll
    for (int panel = 0; panel < kRightPanels; ++panel, to += kPanelBytes) {
      const int column = tile.column + panel * kPanel;
      if (args.tiling.cluster == 1) {
        cute::SM90_TMA_LOAD_3D::copy(&args.right, pipeline.barrier(), kEvictNormal, to, column, skipped, row);
      } else if (panel % 2 == block_in_cluster(args)) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&args.right, pipeline.barrier(), kBothBlocks, kEvictNormal, to,
                                               column, skipped, row);
      }
    }
  }

  // A warp takes 32 of a stage's rows. A quarter warp copies a line, and has 8 neighbouring rows of both
  // panels.
  __device__ static void gather(const Args& args, int warp) {
    const GatherArgs& source = args.gather;
    const int lane = gpu::lane_index();
    const int own_row = warp * gpu::kWarp + lane / 8 * 8;
    Pipeline pipeline(args);
    for_each_wgrad_tile(args, [&](const WgradTile& tile) {
      const int offset = tile.line * 2 + lane % 8 * 16;
      const bool inside[2] = {offset < source.row_bytes, offset + kLineBytes < source.row_bytes};
      const std::byte* from = source.first + (inside[0] ? offset : 0);
      const auto index_of = [&](int row) {
        return row >= 0 && row < tile.rows.count ? source.indices[tile.rows.start + row] : -1;
      };
      int row = warp * gpu::kWarp + lane - zeros(tile);
      int next = index_of(row);
#pragma unroll 1
      for (int left = steps(args, tile); left > 0; --left, pipeline.advance()) {
        int indices[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) indices[i] = __shfl_sync(gpu::kAllLanes, next, i, 8);
        next = index_of(row += kTileK);
        pipeline.await_empty();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const std::byte* line = from + std::uint64_t{max(indices[i], 0) * source.row_step} * 16;
          const std::uint32_t to = pipeline.operands() + own_row * kLineBytes + gpu::swizzled(i, lane % 8);
#pragma unroll
          for (int panel = 0; panel < kConsumers; ++panel)
            gpu::copy_or_clear_async(to + panel * kPanelBytes, line + panel * kLineBytes,
                                     inside[panel] && indices[i] >= 0);
        }
        pipeline.arrive_after_copies(true);
      }
    });
    gpu::commit_copies();
    gpu::await_copies<0>();
  }

  template <class Held>
  __device__ __forceinline__ static void multiply(const Args& args, Pipeline<Args>& pipeline,
                                                  const WgradTile& tile, int warp, Acc& acc, Held& results) {
    const int consumer = warp * gpu::kWarp / kWarpgroup;
    using Mma = Wgmma<Element<kType>, kTileColumns, gmma::Major::MN, gmma::Major::MN>;
    const auto issue = [&](int k, bool zero_init) {
      const std::uint32_t lines = pipeline.operands() + k * kLineBytes;
      Mma::from_shared(acc, descriptor(lines + consumer * kPanelBytes),
                       descriptor(lines + kConsumers * kPanelBytes, kPanelBytes), zero_init);
    };
    Mma::pin(acc);
    pipeline.await_full();
    const int first = min(zeros(tile) / 16 * 16, kTileK - 16);
#pragma unroll 1
    for (int k = first; k < kTileK; k += 16) {
      cute::warpgroup_arrive();
      issue(k, k == first);
      cute::warpgroup_commit_batch();
    }
#pragma unroll 1
    for (int step = 1; step < steps(args, tile); ++step) {
      const int previous = pipeline.stage();
      pipeline.advance();
      pipeline.await_full();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kTileK; k += 16) issue(k, false);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      pipeline.release(previous);
      // The first step may have had few rows.
      if (step >= min(2, steps(args, tile) - 1)) results.flush();
    }
    cute::warpgroup_wait<0>();
    Mma::pin(acc);
    pipeline.release(pipeline.stage());
    pipeline.advance();
    results.flush();
  }
};

template <DType kType, bool kGathers>
gpu::Kernel<Args16Bit> compose() {
  return gpu::Kernel<Args16Bit>(weight_gradient<LoopDirect<kType, kGathers>, kType>);
}

// By whether they gather.
const gpu::Kernel<Args16Bit> kForBFloat16[2]{compose<DType::kBFloat16, false>(),
                                             compose<DType::kBFloat16, true>()};
const gpu::Kernel<Args16Bit> kForFloat16[2]{compose<DType::kFloat16, false>(),
                                            compose<DType::kFloat16, true>()};

// Rows have two coordinates, i and j, and row i + j is meant. A negative i lies outside the map, so a box
// that starts at (-z, j) has z rows of zeros and then the rows from j on. So no row of another group is ever
// read.
CUtensorMap zero_filling_map(const Tensor& rows) {
  return tma::tensor_map(
      rows, L2Promotion::k256Bytes,
      {{rows.shape[1], 1, kPanel}, {kTileK, rows.strides[0], kTileK}, {rows.shape[0], rows.strides[0], 1}});
}

}  // namespace

void launch_16_bit(const WgradProblem& problem, const KernelPlan& plan, const gpu::Queue& queue) {
  Args16Bit args{common_args(problem, plan)};
  const WgradRows& left = args.transposed ? problem.right : problem.left;
  args.right = zero_filling_map(args.transposed ? problem.left : problem.right);
  if (left.gathered) {
    args.gather = gather_args(*left.gathered);
  } else {
    args.left = zero_filling_map(left);
  }
  const auto& kernels = left.dtype == DType::kBFloat16 ? kForBFloat16 : kForFloat16;
  kernels[left.gathered ? 1 : 0].launch(queue, grid_for(args, queue), args);
}

}  // namespace tokenyard::sm90::wgrad
