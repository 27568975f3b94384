// The portable grouped GEMM, on mma.sync, for every GPU from sm_80 on. It multiplies in 16 bits and
// accumulates in float32, so quantised weights are widened on their way to shared memory.
#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/sm80/epilogue.cuh"
#include "gemm/sm80/mainloop.cuh"
#include "gemm/sm80/rows.cuh"

namespace tokenyard::sm80 {
namespace {

template <class Source, class Loop, class Epi, class Sink>
__device__ __forceinline__ void run_tile(const GemmArgs& args, const Tile& tile) {
  const int row = gpu::warp_index() / 4 * kWarpSide;
  const int weight_row = gpu::warp_index() % 4 * kWarpSide;
  Acc acc = {};
  Loop::template multiply<Source>(args, tile, row, weight_row, acc);
  // The epilogue reuses the stages' memory.
  __syncthreads();
  Epi::template finish<Sink>(args, tile, row, weight_row, acc);
}

template <class Source, class Loop, class Epi, class Sink>
  requires RowSource<Source> && MainLoop<Loop, Source> && Epilogue<Epi, Sink> && Vec8Sink<Sink>
__global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ GemmArgs args) {
  gpu::await_previous_kernel();
  gpu::for_each_tile(
      args.list, args.tiling, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x),
      [&](const TilePlace& place) { run_tile<Source, Loop, Epi, Sink>(args, args.tiling.full_tile(place)); });
}

template <DType kIn, DType kOut, WeightLoad kLoad>
gpu::Kernel<GemmArgs> compose() {
  return gpu::Kernel<GemmArgs>(
      grouped_gemm<ContiguousRows, MmaLoop<kIn, kLoad>, ForwardEpilogue<gpu::narrower_type(kIn, kOut)>,
                   ContiguousSink<kOut>>);
}

template <DType kIn, DType kOut = kIn>
struct Kernels {
  // In the order of WeightLoad.
  gpu::Kernel<GemmArgs> by_load[3]{compose<kIn, kOut, WeightLoad::kAlongK>(),
                                   compose<kIn, kOut, WeightLoad::kAlongN>(),
                                   compose<kIn, kOut, WeightLoad::kRegisters>()};
};

const Kernels<DType::kBFloat16> kForBFloat16;
const Kernels<DType::kFloat16> kForFloat16;

}  // namespace

void launch(const GemmProblem& problem, const KernelPlan& plan, const gpu::Queue& queue) {
  const GemmArgs args{.list = {problem.groups, problem.rows.data.shape[0]},
                      .tiling = {plan.tiles.m, plan.tiles.column_clusters},
                      .k = problem.w.k(),
                      .stages = plan.tiles.stages,
                      .loads_vec8 = plan.loads_vec8,
                      .rows = Matrix(problem.rows.data),
                      .weights = {WeightView(problem.w), WeightView(problem.up_or_w())},
                      .epilogue = gpu::EpilogueArgs(problem)};
  const int load = static_cast<int>(plan.load);
  const auto& kernel =
      problem.rows.data.dtype == DType::kBFloat16 ? kForBFloat16.by_load[load] : kForFloat16.by_load[load];
  kernel.launch(queue, {queue.sms, kThreads, args.stages * kStageBytes}, args);
}

}  // namespace tokenyard::sm80
