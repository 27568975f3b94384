// The portable weight gradient, on mma.sync. A block sums one tile of the result over all its group's rows.
//
// A stage has 64 rows, in four panels of 64 columns: two of the left operand and two of the right. Both have
// the summed dimension running down, so ldmatrix transposes them.
#include "gemm/common/cuda/args.h"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm80/mma.cuh"
#include "gemm/sm80/tile_configs.h"

namespace tokenyard::sm80 {
namespace {

constexpr int kPanelBytes = kTileK * 128;
constexpr int kWgradStageBytes = 4 * kPanelBytes;

struct WgradArgs {
  GroupList list;
  int sizes[2];  // m and n.
  Matrix operands[2];
  Matrix out;  // Of group 0.
  std::int64_t group_step;
  bool accumulate;
};

// Entry [m][n][2h + e] belongs to line 16m + 8h + lane / 4 and column 8n + 2 (lane % 4) + e of the warp's.
using WgradAcc = float[4][4][4];

__device__ std::uint32_t stage_at(int step) {
  return gpu::shared_address(gpu::shared_memory()) + step % kWgradStages * kWgradStageBytes;
}

// Rows past the group's end, which may hold NaN, load as zeros.
__device__ void load_stage(const WgradArgs& args, RowSpan rows, const int (&corner)[2], int step) {
  const int chunk = static_cast<int>(threadIdx.x) % 8;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int panel = i / 2;
    const int line = i % 2 * 32 + static_cast<int>(threadIdx.x) / 8;
    const int column = corner[panel / 2] + panel % 2 * 64 + chunk * 8;
    const std::int64_t row = std::int64_t{step} * kTileK + line;
    const int valid = row < rows.count ? min(max(args.sizes[panel / 2] - column, 0), 8) * 2 : 0;
    const Matrix& from = args.operands[panel / 2];
    gpu::copy_async<16>(stage_at(step) + panel * kPanelBytes + gpu::swizzled(line, chunk),
                        valid > 0 ? from.row(rows.start + row).data + column * 2 : from.data, valid);
  }
}

template <DType kType>
__device__ __forceinline__ void multiply_stage(WgradAcc& acc, int step, int warp) {
  const int lane = gpu::lane_index();
  const std::uint32_t left = stage_at(step) + warp / 4 * kPanelBytes;
  const std::uint32_t right = stage_at(step) + (2 + warp / 2 % 2) * kPanelBytes;
#pragma unroll
  for (int k = 0; k < kTileK; k += 16) {
    std::uint32_t a[4][4];
#pragma unroll
    for (int m = 0; m < 4; ++m)
      gpu::load_matrices<true>(a[m],
                               left + gpu::swizzled(k + lane / 16 * 8 + lane % 8, 2 * m + lane / 8 % 2));
#pragma unroll
    for (int n = 0; n < 4; n += 2) {
      std::uint32_t b[4];
      gpu::load_matrices<true>(b, right + gpu::swizzled(k + lane % 16, warp % 2 * 4 + n + lane / 16));
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        mma<kType>(acc[m][n], a[m], b[0], b[1]);
        mma<kType>(acc[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Through shared memory, 16 lines at a time, so that a warp writes 32 neighbouring elements.
__device__ __forceinline__ void store_acc(const WgradArgs& args, const WgradAcc& acc, int group,
                                          int first_line, int first_column) {
  auto& staging = reinterpret_cast<float (*)[16][gpu::kWarp + 8]>(gpu::shared_memory())[gpu::warp_index()];
  const int lane = gpu::lane_index();
  Matrix out = args.out;
  out.data += group * args.group_step;
#pragma unroll
  for (int m = 0; m < 4; ++m, first_line += 16) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      staging[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2] = acc[m][i / 4][i % 4];
    __syncwarp();
    const int column = first_column + lane;
    for (int line = 0; column < args.sizes[1] && line < min(16, args.sizes[0] - first_line); ++line) {
      const float before = args.accumulate ? out.real(first_line + line, column) : 0.0F;
      store_real(out.row(first_line + line), out.dtype, column, before + staging[line][lane]);
    }
    __syncwarp();
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) wgrad(const __grid_constant__ WgradArgs args) {
  gpu::await_previous_kernel();
  const int warp = gpu::warp_index();
  const int across = ceil_div(args.sizes[1], kWgradSide);
  const std::int64_t tiles = std::int64_t{ceil_div(args.sizes[0], kWgradSide)} * across;
  for (std::int64_t index = blockIdx.x; index < tiles * args.list.groups; index += gridDim.x) {
    const auto group = static_cast<int>(index / tiles);
    const auto tile = static_cast<int>(index % tiles);
    const int corner[2] = {tile / across * kWgradSide, tile % across * kWgradSide};
    const RowSpan rows = args.list.span(group);
    if (rows.count == 0 && args.accumulate) continue;
    const int steps = ceil_div(rows.count, kTileK);
    WgradAcc acc = {};
    // The first rounds only load.
#pragma unroll 1
    for (int step = 1 - kWgradStages; step < steps; ++step) {
      gpu::await_copies<kWgradStages - 2>();
      __syncthreads();
      if (step + kWgradStages - 1 < steps) load_stage(args, rows, corner, step + kWgradStages - 1);
      gpu::commit_copies();
      if (step >= 0) multiply_stage<kType>(acc, step, warp);
    }
    __syncthreads();
    store_acc(args, acc, group, corner[0] + warp / 4 * 64, corner[1] + warp % 4 * 32);
  }
}

const gpu::Kernel kWgradBFloat16(wgrad<DType::kBFloat16>);
const gpu::Kernel kWgradFloat16(wgrad<DType::kFloat16>);

}  // namespace

void launch(const WgradProblem& problem, const gpu::Queue& queue) {
  const Tensor& out = problem.out;
  (problem.left.dtype == DType::kBFloat16 ? kWgradBFloat16 : kWgradFloat16)
      .launch(queue, {queue.sms, kThreads, kWgradStages * kWgradStageBytes},
              {.list = {problem.groups, problem.left.shape[0]},
               .sizes = {static_cast<int>(out.shape[1]), static_cast<int>(out.shape[2])},
               .operands = {Matrix(problem.left), Matrix(problem.right)},
               .out = matrix_of(out, 0),
               .group_step = out.strides[0] * size_of(out.dtype),
               .accumulate = problem.accumulate});
}

}  // namespace tokenyard::sm80
