// kFp8Block weights and their transpose, in one pass. A block has one scale, so both have the same codes.
#include "formats/both_ways.h"
#include "formats/cuda/fp8_block.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kTeams = 4;

// A stack of matrices.
struct Stack {
  Matrix first;
  std::int64_t step;

  explicit Stack(const Tensor& stack)
      : first(matrix_of(stack, 0)), step(stack.strides[0] * size_of(stack.dtype)) {}

  __device__ Row at(int matrix, int row, int column) const {
    return {first.row(row).from(column).data + matrix * step, first.column_step};
  }
};

struct BothWaysArgs {
  Stack from, codes, scales, transposed_codes, transposed_scales;
  int matrices, height, width;
};

// Of four rows of four bytes.
__device__ void transpose_bytes(std::uint32_t a, std::uint32_t b, std::uint32_t c, std::uint32_t d,
                                std::uint32_t* columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const std::uint32_t upper = __byte_perm(a, b, half == 0 ? 0x5140 : 0x7362);
    const std::uint32_t lower = __byte_perm(c, d, half == 0 ? 0x5140 : 0x7362);
    columns[2 * half] = __byte_perm(upper, lower, 0x5410);
    columns[2 * half + 1] = __byte_perm(upper, lower, 0x7632);
  }
}

__device__ void rows_to_columns(BlockCodes& codes) {
  std::uint32_t halves[2][8];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint2* rows = codes + 4 * half;
    transpose_bytes(rows[0].x, rows[1].x, rows[2].x, rows[3].x, halves[half]);
    transpose_bytes(rows[0].y, rows[1].y, rows[2].y, rows[3].y, halves[half] + 4);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) codes[i] = {halves[0][i], halves[1][i]};
}

template <DType kType>
__device__ BlockScale scale_of(const Block<kType>& block, const Team& team) {
  const std::uint32_t pair = block.halves_amax(block.column_amaxes());
  auto* amaxes = reinterpret_cast<std::uint32_t*>(team.storage().columns.amaxes);
  amaxes[Team::thread() / kWarp] = __reduce_max_sync(kAllLanes, max(pair >> 16, pair & 0xffffU));
  team.sync();
  const std::uint32_t amax = __reduce_max_sync(kAllLanes, amaxes[lane_index() % Team::kWarps]);
  return block_scale(Format::kFp8Block, block.wide_bits(amax), false, 1.0F);
}

template <DType kType>
__global__ void __launch_bounds__(kTeams* Team::kThreads, 1)
    quantize_weights(const __grid_constant__ BothWaysArgs args) {
  await_previous_kernel();
  const Team team;
  const int down = ceil_div(args.height, kBlockSide), across = ceil_div(args.width, kBlockSide);
  const bool aligned = args.from.first.aligned() && args.from.step % 16 == 0;
  const int count = args.matrices * down * across;
  for (auto index = static_cast<int>(blockIdx.x) * kTeams + team.index(); index < count;
       index += static_cast<int>(gridDim.x) * kTeams) {
    const int matrix = index / across / down, y = index / across % down, x = index % across;
    const int top = y * kBlockSide, left = x * kBlockSide;
    const int height = args.height - top, width = args.width - left;
    Block<kType> block;
    block.load(height, width, aligned, [&](int i) {
      return args.from.at(matrix, top + Team::first_row() + i, left + Team::first_column());
    });
    const BlockScale scale = scale_of(block, team);
    if (Team::thread() == 0) {
      args.scales.at(matrix, y, x).at<std::uint32_t>(0) = scale.bits;
      args.transposed_scales.at(matrix, x, y).at<std::uint32_t>(0) = scale.bits;
    }
    const float reciprocal = __frcp_rn(scale.divisor);
    BlockCodes codes;
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = block.encode_row(i, scale.divisor, reciprocal);
    store_codes(codes, args.codes.at(matrix, top, left).data, args.codes.first.row_step, height, width);
    rows_to_columns(codes);
    team.transpose(codes);
    store_codes(codes, args.transposed_codes.at(matrix, left, top).data, args.transposed_codes.first.row_step,
                width, height);
  }
}

const Kernel kFromBFloat16(quantize_weights<DType::kBFloat16>);
const Kernel kFromFloat16(quantize_weights<DType::kFloat16>);

}  // namespace

void quantize_both_ways(const Tensor& stack, const Values& to, const Values& transposed,
                        const Context& context) {
  const OnDevice on(stack.device);
  const Queue queue(stack.device, context);
  const auto size = [&](int dim) { return static_cast<int>(stack.shape[dim]); };
  (stack.dtype == DType::kBFloat16 ? kFromBFloat16 : kFromFloat16)
      .launch(queue, {queue.sms, kTeams * Team::kThreads, kTeams * sizeof(Team::Storage)},
              {Stack(stack), Stack(to.data), Stack(to.scales), Stack(transposed.data),
               Stack(transposed.scales), size(0), size(1), size(2)});
}

}  // namespace tokenyard::gpu
