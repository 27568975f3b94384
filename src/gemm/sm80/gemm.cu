// The portable grouped GEMM, on mma.sync, for every GPU from sm_80 on. It multiplies in 16 bits and sums in
// float32, so quantised weights are widened on their way to shared memory.
#include <algorithm>

#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/sm80/epilogue.cuh"
#include "gemm/sm80/loader.cuh"
#include "gemm/sm80/mma.cuh"

namespace tokenyard::sm80 {
namespace {

// One stage, for the warp's first kUnits × 16 rows.
template <DType kType, Source kSource, int kUnits>
__device__ __forceinline__ void multiply_stage(Acc& acc, int stage, int row, int weight_row) {
  const int lane = gpu::lane_index();
  const std::uint32_t base = gpu::shared_address(gpu::shared_memory()) + stage * kStageBytes;
  const std::uint32_t weights = base + kRowsBytes + weight_row * 128;
#pragma unroll
  for (int k = 0; k < kTileK / 16; ++k) {
    std::uint32_t a[kUnits][4];
#pragma unroll
    for (int m = 0; m < kUnits; ++m)
      gpu::load_matrices(a[m], base + (row + m * 16) * 128 + gpu::swizzled(lane % 16, 2 * k + lane / 16));
#pragma unroll
    for (int n = 0; n < kWarpSide / 8; n += 2) {
      std::uint32_t b[4];
      if constexpr (kSource == Source::kColumns) {
        gpu::load_matrices<true>(b, weights + k * 16 * 128 + gpu::swizzled(lane % 16, n + lane / 16));
      } else {
        gpu::load_matrices(
            b, weights + n * 8 * 128 + gpu::swizzled(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kUnits; ++m) {
        mma<kType>(acc[m][n], a[m], b[0], b[1]);
        mma<kType>(acc[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Waits for this thread's part of the oldest stage that is loading.
__device__ inline void await_stage(int stages) {
  if (stages == 4) return gpu::await_copies<2>();
  stages == 3 ? gpu::await_copies<1>() : gpu::await_copies<0>();
}

template <DType kType, Source kSource>
__device__ __forceinline__ void run_tile(const GemmArgs& args, const Tile& tile) {
  const int row = gpu::warp_index() / 4 * kWarpSide;
  const int weight_row = gpu::warp_index() % 4 * kWarpSide;
  const int steps = ceil_div(args.k, kTileK);
  const int ahead = args.stages - 1;
  Loader<kType, kSource> loader(args, tile);
  Acc acc = {};
  // The first `ahead` rounds only load.
  int filling = 0;
#pragma unroll 1
  for (int step = -ahead; step < steps; ++step) {
    await_stage(args.stages);
    __syncthreads();
    const int next = step + ahead;
    const int stage = filling == ahead ? 0 : filling + 1;
    if (next < steps) loader.begin(next, filling);
    gpu::commit_copies();
    if (step >= 0 && tile.rows > row + 32) {
      multiply_stage<kType, kSource, 4>(acc, stage, row, weight_row);
    } else if (step >= 0 && tile.rows > row) {
      multiply_stage<kType, kSource, 2>(acc, stage, row, weight_row);
    }
    if (next < steps) loader.end(next, filling);
    filling = stage;
  }
  __syncthreads();
  store_acc<kType>(args, acc, tile, row, weight_row);
}

template <DType kType, Source kSource>
__global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ GemmArgs args) {
  gpu::await_previous_kernel();
  gpu::for_each_tile(
      args.list, args.tiling, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x),
      [&](const TilePlace& place) { run_tile<kType, kSource>(args, args.tiling.full_tile(place)); });
}

template <DType kType>
struct Kernels {
  // In the order of Source.
  gpu::Kernel<GemmArgs> by_source[3]{gpu::Kernel(grouped_gemm<kType, Source::kLines>),
                                     gpu::Kernel(grouped_gemm<kType, Source::kColumns>),
                                     gpu::Kernel(grouped_gemm<kType, Source::kRegisters>)};
};

const Kernels<DType::kBFloat16> kForBFloat16;
const Kernels<DType::kFloat16> kForFloat16;

Source choose_source(const Weights& first, const Weights& second) {
  const auto both_in_lines = [&](int dim) {
    return gpu::is_aligned_along(first.data, dim) && gpu::is_aligned_along(second.data, dim);
  };
  if (first.format != Format::kPlain) return Source::kRegisters;
  if (both_in_lines(2)) return Source::kLines;
  return both_in_lines(1) ? Source::kColumns : Source::kRegisters;
}

}  // namespace

void run(const GemmProblem& problem, const gpu::Queue& queue) {
  const Weights& second = problem.up ? *problem.up : problem.w;
  GemmArgs args{.list = {problem.groups, problem.rows.data.shape[0]},
                .tiling = {kTileRows, ceil_div(problem.w.n(), problem.up ? kTileWeights / 2 : kTileWeights)},
                .k = problem.w.k(),
                .stages = std::min(queue.shared_bytes / kStageBytes, kMaxStages),
                .vec8s = gpu::in_vec8s(WeightView(problem.w), problem.w.k()) &&
                         gpu::in_vec8s(WeightView(second), problem.w.k()),
                .rows = Matrix(problem.rows.data),
                .weights = {WeightView(problem.w), WeightView(second)},
                .epilogue = gpu::EpilogueArgs(problem)};
  const int source = static_cast<int>(choose_source(problem.w, second));
  const auto& kernel = problem.rows.data.dtype == DType::kBFloat16 ? kForBFloat16.by_source[source]
                                                                   : kForFloat16.by_source[source];
  kernel.launch(queue, {queue.sms, kThreads, args.stages * kStageBytes}, args);
}

}  // namespace tokenyard::sm80
