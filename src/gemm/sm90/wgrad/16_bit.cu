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
  static constexpr int stages = k16BitStages;
  static constexpr int stage_bytes = (kConsumers + kRightPanels) * kPanelBytes;
  CUtensorMap left, right;
};

// The first step has the odd rows, with zeros before them. An empty group has one step, all zeros.
template <DType kType>
struct LoopDirect {
  using Args = Args16Bit;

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
    pipeline.full().arrive_and_expect_tx(Args::stage_bytes);
#pragma unroll
    for (int panel = 0; panel < kConsumers; ++panel, to += kPanelBytes)
      cute::SM90_TMA_LOAD_3D::copy(&args.left, pipeline.barrier(), kEvictNormal, to,
                                   tile.line + panel * kPanel, skipped, row);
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

  __device__ __forceinline__ static void multiply(const Args& args, Pipeline<Args>& pipeline,
                                                  const WgradTile& tile, int warp, Acc& acc) {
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
    }
    cute::warpgroup_wait<0>();
    Mma::pin(acc);
    pipeline.release(pipeline.stage());
    pipeline.advance();
  }
};

const gpu::Kernel kForBFloat16(weight_gradient<LoopDirect<DType::kBFloat16>, DType::kBFloat16>);
const gpu::Kernel kForFloat16(weight_gradient<LoopDirect<DType::kFloat16>, DType::kFloat16>);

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
  const Args16Bit args{common_args(problem, plan), zero_filling_map(problem.left),
                       zero_filling_map(problem.right)};
  (problem.left.dtype == DType::kBFloat16 ? kForBFloat16 : kForFloat16)
      .launch(queue, grid_for(args, queue), args);
}

}  // namespace tokenyard::sm90::wgrad
