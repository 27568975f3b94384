#include <cuda/std/utility>

#include "formats/cuda/fp8_rows.cuh"
#include "formats/cuda/strip.cuh"
#include "formats/int4.h"
#include "formats/values.h"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 32;

struct QuantizeArgs {
  QuantizeJob job;
  Tiles128 tiles;
};

__global__ void __launch_bounds__(kWarps* kWarp, 1)
    quantize_matrix(const __grid_constant__ QuantizeArgs args) {
  await_previous_kernel();

  const WarpShare share(warp_index(), kWarps);
  if (args.job.format == Format::kFp8Block) {
    for (std::int64_t index = share.first; index < args.tiles.count(); index += share.stride) {
      const Tiles128::Span span = args.tiles.span(index);
      RowQuantizer(args.job, 0, span.skipped).quantize_tile(span);
    }
  } else {
    RowQuantizer(args.job, 0).quantize_rows(args.tiles.rows, share);
  }
}

template <int kRowWarps>
__global__ void __launch_bounds__(kRowWarps* kWarp, 1)
    quantize_fp8_rows(const __grid_constant__ QuantizeArgs args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kRowWarps);
  for (std::int64_t row = share.first; row < args.tiles.rows; row += share.stride)
    quantize_held_row<kRowWarps>(args.job, row);
}

constexpr int kStrips = 128 / kStripColumns;
constexpr int kWarpgroups = 4;

// kFp8Block at the speed of memory, as training needs it on every step. A warpgroup holds a whole block.
// With kTransposed, x is contiguous down its columns, so the strips lie across the block.
template <DType kType, bool kTransposed>
__global__ void __launch_bounds__(kWarpgroups * kStrips * kWarp, 1)
    quantize_blocks(const __grid_constant__ QuantizeArgs args) {
  await_previous_kernel();
  const QuantizeJob& job = args.job;
  const int warpgroup = warp_index() / kStrips;
  const int offset = warp_index() % kStrips * kStripColumns;
  auto* amaxes = reinterpret_cast<uint4*>(shared_memory()) + 2 * warpgroup;
  const WarpShare share(warpgroup, kWarpgroups);
  int buffer = 0;
  for (std::int64_t index = share.first; index < args.tiles.count(); index += share.stride, buffer ^= 1) {
    const Tiles128::Span span = args.tiles.span(index);
    const auto rows = static_cast<int>(span.end_row - span.first_row);
    const int first = span.block * 128;
    Matrix from = job.x;
    from.data = from.row(span.first_row).from(first).data + span.skipped;
    if constexpr (kTransposed) cuda::std::swap(from.row_step, from.column_step);
    from.data += offset * from.column_step;
    const int lines = kTransposed ? job.width - first : rows;
    const int columns = (kTransposed ? rows : job.width - first) - offset;
    const Strip<kType> strip(from, lines, columns);

    Vec8 column_amaxes;
    strip.column_amaxes(column_amaxes);
    reinterpret_cast<std::uint32_t*>(&amaxes[buffer])[offset / kStripColumns] =
        max_across(amax_of(column_amaxes), 4);
    sync_threads(1 + warpgroup, kStrips * kWarp);
    const uint4 all = amaxes[buffer];
    const BlockScale scale =
        block_scale(Format::kFp8Block, max(max(all.x, all.y), max(all.z, all.w)), job.round_scale, 1.0F);
    if (offset == 0 && lane_index() == 0) job.store_scale(span.scale_row, span.block, scale);

    const int line = strip.first_row();
    const int column = strip.first_column();
    if (line >= lines || column >= columns) continue;
    const Matrix& to = job.to.of[kData];
    std::byte* own = to.row(span.first_row + (kTransposed ? offset + column : line)).data + first +
                     (kTransposed ? line : offset + column);
#pragma unroll
    for (int i = 0; i < (kTransposed ? 8 : strip.kOwnRows); ++i, own += to.row_step) {
      if constexpr (kTransposed) {
        if (column + i < columns) *reinterpret_cast<uint4*>(own) = strip.encode_column(i, scale.divisor);
      } else if (line + i < lines) {
        *reinterpret_cast<uint2*>(own) = strip.encode_row(i, scale.divisor);
      }
    }
  }
}

// Each lane reads lines of its own, so few warps keep those in the cache.
constexpr int kInt4Warps = 16;

__global__ void __launch_bounds__(kInt4Warps* kWarp, 1) quantize_int4(const __grid_constant__ Int4Job job) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kInt4Warps);
  const int blocks = job.blocks();
  for (std::int64_t index = share.first * kWarp + lane_index(); index < job.rows * blocks;
       index += share.stride * kWarp)
    job.quantize_block(index / blocks, static_cast<int>(index % blocks));
}

const Kernel kQuantize(quantize_matrix);
const HeldRowKernels<QuantizeArgs> kQuantizeFp8Rows{
    Kernel(quantize_fp8_rows<32>), Kernel(quantize_fp8_rows<16>), Kernel(quantize_fp8_rows<8>)};
const Kernel kQuantizeInt4(quantize_int4);

// By whether x is float16, and whether it is transposed.
const Kernel<QuantizeArgs> kQuantizeBlocks[2][2]{
    {Kernel(quantize_blocks<DType::kBFloat16, false>), Kernel(quantize_blocks<DType::kBFloat16, true>)},
    {Kernel(quantize_blocks<DType::kFloat16, false>), Kernel(quantize_blocks<DType::kFloat16, true>)}};

}  // namespace

void quantize(const QuantizeJob& job, const Tiles128& tiles, Device device, const Context& context) {
  const Queue queue(device, context);
  // Rows that start on 16 bytes have room for whole vectors.
  if (job.format == Format::kFp8Block && job.x.dtype != DType::kFloat32 && job.to.of[kData].aligned()) {
    return kQuantizeBlocks[job.x.dtype == DType::kFloat16][job.x.row_step < job.x.column_step].launch(
        queue, {queue.sms, kWarpgroups * kStrips * kWarp, kWarpgroups * 2 * sizeof(uint4)}, {job, tiles});
  }
  // With fewer rows, several warps share each.
  const bool many = tiles.rows * ceil_div(job.width, RowQuantizer::kSpan) > std::int64_t{queue.sms} * kWarps;
  if (many && kQuantizeFp8Rows.take(job)) return kQuantizeFp8Rows.launch(queue, {job, tiles});
  kQuantize.launch(queue, {queue.sms, kWarps * kWarp}, {job, tiles});
}

void quantize(const Int4Job& job, Device device, const Context& context) {
  const Queue queue(device, context);
  kQuantizeInt4.launch(queue, {queue.sms, kInt4Warps * kWarp}, job);
}

}  // namespace tokenyard::gpu
