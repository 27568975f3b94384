// The weight gradient in block-scaled FP8. A stage is one panel of the left operand and two of the right.
#include "gemm/sm90/wgrad/kernel.cuh"
// After that, which configures CuTe.
#include "gemm/common/fp8_operands.h"
#include "gemm/sm90/wgrad/panel.h"

namespace tokenyard::sm90::wgrad {
namespace {

constexpr int kPanelStep = (sizeof(Panel) + 1023) / 1024 * 1024;  // In a stage, as the swizzle needs.

struct Fp8Args : WgradArgs {
  static constexpr int kStagingBuffers = 1;  // A fourth stage gains more than further buffers would.
  static constexpr int first_stage = staging_bytes(kStagingBuffers);
  static constexpr int stages = kFp8Stages;
  static constexpr int stage_bytes = 3 * kPanelStep;
  Panels left, right;
};

struct LoopFp8 {
  using Args = Fp8Args;
  static constexpr int kGatheringWarps = 0;
  static constexpr bool kHoldsResults = false;  // It has no registers to spare.

  __device__ static int steps(const Args& args, const WgradTile& tile) {
    return args.left.blocks_of(tile.rows.count, tile.first_block);
  }

  // A tile past the result's edge repeats the last panel.
  __device__ static void load_stage(const Args& args, const WgradTile& tile, int step,
                                    const Pipeline<Args>& pipeline) {
    const auto source = [&](const Panels& panels, int column) {
      return &panels.at(tile.first_block + step, min(column / kPanelColumns, panels.across - 1));
    };
    const auto load = [&](const Panel* from, int place) {
      cute::SM90_BULK_COPY_G2S::copy(from, pipeline.barrier(),
                                     &gpu::in_shared<Panel>(pipeline.operands() + place * kPanelStep),
                                     sizeof(Panel));
    };
    pipeline.full().arrive_and_expect_tx(3 * sizeof(Panel));
    load(source(args.left, tile.line), 0);
    if (args.tiling.cluster == 1) {
      load(source(args.right, tile.column), 1);
      return load(source(args.right, tile.column + kPanelColumns), 2);
    }
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], "
        "%2, [%3], %4;" ::"r"(pipeline.operands() + (1 + block_in_cluster(args)) * kPanelStep),
        "l"(source(args.right, tile.column + block_in_cluster(args) * kPanelColumns)), "n"(sizeof(Panel)),
        "r"(gpu::shared_address(pipeline.barrier())), "h"(kBothBlocks)
        : "memory");
  }

  // The tensor cores sum one block of a quarter of the columns, while each thread scales the last quarter's
  // into its own accumulators. The left operand stays in registers, or shared memory could not keep up.
  template <class Held>
  __device__ __forceinline__ static void multiply(const Args& args, Pipeline<Args>& pipeline,
                                                  const WgradTile& tile, int warp, Acc& acc,
                                                  Held& /*results*/) {
    constexpr int kQuarter = kTileColumns / 4;
    using Mma = Wgmma<cutlass::float_e4m3_t, kQuarter>;
    const int lane = gpu::lane_index();
#pragma unroll
    for (float& sum : acc) sum = 0;
    float blocks[2][kQuarter / 2] = {};
#pragma unroll 1
    for (int left = steps(args, tile); left > 0; --left, pipeline.advance()) {
      pipeline.await_full();
      const std::uint32_t stage = pipeline.operands();
      std::uint32_t lines[4][4];
#pragma unroll
      for (int k = 0; k < 4; ++k)
        gpu::load_matrices(lines[k],
                           stage + gpu::swizzled(warp * kStagingLines + lane % 16, 2 * k + lane / 16));
      const float* line_scales =
          gpu::in_shared<Panel>(stage).scales + Panel::scale_index(warp * kStagingLines + lane / 4);
      const float own[2] = {line_scales[0], line_scales[Panel::scale_index(8)]};
      const auto panel_of = [&](int quarter) { return stage + (1 + quarter / 2) * kPanelStep; };
      const auto start = [&](int quarter) {
        Mma::pin(blocks[quarter % 2]);
        Mma::start_line(blocks[quarter % 2], lines,
                        descriptor(panel_of(quarter) + quarter % 2 * kQuarter * kLineBytes), true);
      };
      start(0);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        auto& block = blocks[quarter % 2];
        if (quarter < 3) start(quarter + 1);
        const auto* scales = reinterpret_cast<const float4*>(gpu::in_shared<Panel>(panel_of(quarter)).scales +
                                                             quarter % 2 * kQuarter) +
                             lane % 4;
        float4 next = scales[0];
        quarter < 3 ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
        Mma::pin(block);
#pragma unroll
        for (int i = 0; i < kQuarter / 16; ++i) {
          const float four[4] = {next.x, next.y, next.z, next.w};
          if (i + 1 < kQuarter / 16) next = scales[4 * (i + 1)];
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            float& sum = acc[quarter * kQuarter / 2 + 8 * i + j];
            sum = fmaf(block[8 * i + j] * own[j / 2 % 2], four[j / 4 * 2 + j % 2], sum);
            cute::warpgroup_fence_operand(sum);
          }
        }
      }
      __syncwarp();
      pipeline.release(pipeline.stage());
    }
  }
};

template <DType kOut>
gpu::Kernel<Fp8Args> compose() {
  return gpu::Kernel<Fp8Args>(weight_gradient<LoopFp8, kOut>);
}

const gpu::Kernel<Fp8Args> kFp8ToBFloat16 = compose<DType::kBFloat16>();
const gpu::Kernel<Fp8Args> kFp8ToFloat16 = compose<DType::kFloat16>();

}  // namespace

void launch_fp8(const WgradProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                const Context& context) {
  const DType dtype = problem.left.dtype;
  const auto panels_of = [&](const WgradRows& rows) {
    if (rows.panels.ndim != 0) return rows.panels;
    return wgrad::quantize_operand(rows, std::nullopt, dtype, problem.groups, false, context).columns.panels;
  };
  const Tensor left = panels_of(problem.left);
  const Tensor right = panels_of(problem.right);
  const Fp8Args args{common_args(problem, plan), Panels(left), Panels(right)};
  (dtype == DType::kBFloat16 ? kFp8ToBFloat16 : kFp8ToFloat16).launch(queue, grid_for(args, queue), args);
}

}  // namespace tokenyard::sm90::wgrad
