// The pass before a GEMM whose accumulators count in units of each row's current block scale.
#include <cfloat>

#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/sm90/scale_ratios.h"

namespace tokenyard::sm90 {
namespace {

constexpr int kWarps = 32;

// No unit is smaller than this times its row's largest, so that the accumulators cannot overflow.
constexpr float kLeastRatio = 0x1p-60F;

struct RatioArgs {
  SpanList list;
  Matrix scales;
  Matrix ratios;
  int blocks;
  bool starts_next_kernel;
};

__global__ void __launch_bounds__(kWarps* gpu::kWarp, 1) find_ratios(const __grid_constant__ RatioArgs args) {
  if (args.starts_next_kernel) gpu::let_next_kernel_start();
  gpu::await_previous_kernel();
  gpu::for_each_span<kWarps>(args.list, 1, [&](int group, int row, int /*span*/) {
    const auto scale = [&](int block) {
      return *reinterpret_cast<const float*>(args.scales.row(row).from(block).data +
                                             group * args.list.scale_skip);
    };
    float largest = 0.0F;
    for (int block = gpu::lane_index(); block < args.blocks; block += gpu::kWarp)
      largest = fmaxf(largest, fabsf(scale(block)));
    largest = __uint_as_float(__reduce_max_sync(gpu::kAllLanes, __float_as_uint(largest)));
    const float least = fmaxf(largest * kLeastRatio, FLT_TRUE_MIN);
    const auto unit = [&](int block) { return fabsf(scale(block)) < least ? least : scale(block); };
    for (int block = gpu::lane_index(); block < args.blocks; block += gpu::kWarp) {
      args.ratios.row(row).at<float>(block) =
          block == 0 ? unit(args.blocks - 1) : unit(block - 1) / unit(block);
    }
  });
}

const gpu::Kernel kFindRatios(find_ratios);

}  // namespace

Tensor scale_ratios(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue,
                    const Context& context) {
  const Values& rows = problem.rows;
  const std::int64_t capacity = rows.data.shape[0];
  const int blocks = static_cast<int>(rows.scales.shape[1]);
  Tensor ratios = context.allocate({capacity, blocks}, DType::kFloat32, queue.device);
  ratios.strides[0] = 1;
  ratios.strides[1] = capacity;
  kFindRatios.launch(queue, {queue.sms, kWarps * gpu::kWarp},
                     {{problem.groups, capacity},
                      Matrix(rows.scales),
                      Matrix(ratios),
                      blocks,
                      plan.tiles.pdl_role != PdlRole::kNone});
  return ratios;
}

}  // namespace tokenyard::sm90
