// The weight gradient in block-scaled FP8. The tensor cores take FP8 only if it is contiguous along the sum,
// so a pass first transposes each operand into panels: 128 columns of one block of a group's rows, laid out
// as a stage wants them. A stage is one panel of the left operand and two of the right.
#include "gemm/sm90/wgrad/kernel.cuh"
// After that, which configures CuTe.
#include "formats/cuda/strip.cuh"
#include "formats/scaling.h"

namespace tokenyard::sm90::wgrad {
namespace {

constexpr int kPanelColumns = 128;
static_assert(kColumnBlock == kFp8TileK && kColumnBlock == kLineBytes && kColumnBlock == gpu::kStripRows &&
              kPanelColumns == kTileLines);

struct Panel {
  std::byte lines[kPanelColumns * kLineBytes];  // One for each column, swizzled.
  float scales[kPanelColumns];
};

// By block, then across the operand. Groups that overlap may have more blocks than there is room for.
struct Panels {
  Panel* all;
  int blocks;
  int across;

  __device__ Panel& at(int block, int panel) const { return all[std::int64_t{block} * across + panel]; }
  __device__ int blocks_of(int count, int first_block) const {
    return max(0, min(ceil_div(count, kColumnBlock), blocks - first_block));
  }
};

struct TransposeArgs {
  GroupList list;
  Matrix from;
  int width;
  Panels to;
};

constexpr int kTransposeWarps = 16;
constexpr int kStrips = kPanelColumns / gpu::kStripColumns;

template <DType kType>
__device__ void transpose_strip(const TransposeArgs& args, RowSpan rows, int first_column, Panel& panel) {
  Matrix from = args.from;
  from.data = from.row(rows.start).from(first_column).data;
  const gpu::Strip<kType> strip(from, rows.count, args.width - first_column);
  gpu::Vec8 amaxes;
  strip.column_amaxes(amaxes);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int line = first_column % kPanelColumns + strip.first_column() + i;
    const float scale = block_scale(Format::kFp8, magnitude_bits(amaxes[i]), true, 1.0F).divisor;
    *reinterpret_cast<uint4*>(panel.lines + gpu::swizzled(line, strip.first_row() / 16)) =
        strip.encode_column(i, scale);
    if (strip.first_row() == 0) panel.scales[line] = scale;
  }
}

// Neighbouring warps of a block take neighbouring strips.
template <DType kType>
__global__ void __launch_bounds__(kTransposeWarps* gpu::kWarp, 1)
    transpose_rows(const __grid_constant__ TransposeArgs args) {
  gpu::await_previous_kernel();
  const int across = args.to.across * kStrips;
  std::int64_t index = blockIdx.x * kTransposeWarps + gpu::warp_index();
  for (int group = 0, first_block = 0; group < args.list.groups; ++group) {
    const auto [start, count] = args.list.span(group);
    const int blocks = args.to.blocks_of(count, first_block);
    for (; index < std::int64_t{blocks} * across; index += gridDim.x * kTransposeWarps) {
      const auto block = static_cast<int>(index / across);
      const auto strip = static_cast<int>(index % across);
      transpose_strip<kType>(args, {start + block * kColumnBlock, count - block * kColumnBlock},
                             strip * gpu::kStripColumns, args.to.at(first_block + block, strip / kStrips));
    }
    index -= std::int64_t{blocks} * across;
    first_block += blocks;
  }
}

constexpr int kPanelStep = (sizeof(Panel) + 1023) / 1024 * 1024;  // In a stage, as the swizzle needs.

struct Fp8Args : WgradArgs {
  static constexpr int stages = kFp8Stages;
  static constexpr int stage_bytes = 3 * kPanelStep;
  Panels left, right;
};

struct LoopFp8 {
  using Args = Fp8Args;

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

  // The tensor cores sum one block, and each thread then scales that into its own accumulators.
  __device__ __forceinline__ static void multiply(const Args& args, Pipeline<Args>& pipeline,
                                                  const WgradTile& tile, int warp, Acc& acc) {
    using Mma = Wgmma<cutlass::float_e4m3_t, kPanelColumns>;
    const int lane = gpu::lane_index();
#pragma unroll
    for (float& sum : acc) sum = 0;
    float block[kPanelColumns / 2] = {};
#pragma unroll 1
    for (int left = steps(args, tile); left > 0; --left, pipeline.advance()) {
      pipeline.await_full();
      const float* line_scales =
          gpu::in_shared<Panel>(pipeline.operands()).scales + warp * kStagingLines + lane / 4;
      const float own[2] = {line_scales[0], line_scales[8]};
      const std::uint64_t lines =
          descriptor(pipeline.operands() + warp * gpu::kWarp / kWarpgroup * kWgmmaM * kLineBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t right = pipeline.operands() + (1 + half) * kPanelStep;
        Mma::pin(block);
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k)
          Mma::from_shared(block, lines + k * kDescriptorStep, descriptor(right) + k * kDescriptorStep,
                           k == 0);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        Mma::pin(block);
        const auto* scales = reinterpret_cast<const float2*>(gpu::in_shared<Panel>(right).scales) + lane % 4;
#pragma unroll
        for (int i = 0; i < kPanelColumns / 2; ++i) {
          const float2 pair = scales[i / 4 * 4];
          float& sum = acc[half * kPanelColumns / 2 + i];
          sum = fmaf(block[i] * own[i / 2 % 2], i % 2 == 0 ? pair.x : pair.y, sum);
          cute::warpgroup_fence_operand(sum);
        }
      }
      __syncwarp();
      pipeline.release(pipeline.stage());
    }
  }
};

const gpu::Kernel kTransposeBFloat16(transpose_rows<DType::kBFloat16>);
const gpu::Kernel kTransposeFloat16(transpose_rows<DType::kFloat16>);
const gpu::Kernel kFp8ToBFloat16(weight_gradient<LoopFp8, DType::kBFloat16>);
const gpu::Kernel kFp8ToFloat16(weight_gradient<LoopFp8, DType::kFloat16>);

}  // namespace

void launch_fp8(const WgradProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                const Context& context) {
  const bool bfloat16 = problem.left.dtype == DType::kBFloat16;
  Fp8Args args{common_args(problem, plan)};
  const int blocks = args.list.capacity / kColumnBlock + std::min(args.list.groups, args.list.capacity);
  const auto transpose = [&](const Tensor& rows, Panels& panels) {
    const auto width = static_cast<int>(rows.shape[1]);
    const int across = ceil_div(width, kPanelColumns);
    Tensor memory = context.allocate({blocks, across, sizeof(Panel)}, DType::kUInt8, queue.device);
    panels = {memory.as<Panel>(), blocks, across};
    (bfloat16 ? kTransposeBFloat16 : kTransposeFloat16)
        .launch(queue, {queue.sms, kTransposeWarps * gpu::kWarp}, {args.list, Matrix(rows), width, panels});
    return memory;
  };
  const Tensor left = transpose(problem.left, args.left);
  const Tensor right = transpose(problem.right, args.right);
  (bfloat16 ? kFp8ToBFloat16 : kFp8ToFloat16).launch(queue, grid_for(args, queue), args);
}

}  // namespace tokenyard::sm90::wgrad
