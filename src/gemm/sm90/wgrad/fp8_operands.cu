// The pass of fp8_operands.h. A team takes one panel at a time.
#include <algorithm>

#include "formats/cuda/fp8_block.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/common/fp8_operands.h"
#include "gemm/sm90/wgrad/encode.cuh"

namespace tokenyard::sm90::wgrad {
namespace {

// A team takes up to `run` neighbouring panels of one block at a time, and calls body(the first, count). All
// the blocks of those columns come before the next ones, so that gathered tokens stay in L2 for all their
// rows.
template <int kTeams, class Body>
__device__ __forceinline__ void for_each_run(const GroupList& list, const Panels& panels, int run,
                                             const Team& team, Body body) {
  const int stride = static_cast<int>(gridDim.x) * kTeams;
  const int blocks = blocks_before(list, list.groups);
  int block = static_cast<int>(blockIdx.x) * kTeams + team.index();
#pragma unroll 1
  for (int panel = 0; panel < panels.across; panel += run, block -= blocks) {
    if (block >= blocks) continue;
    gpu::for_each_tile(list, Tiling{kColumnBlock, 1}, block, stride, [&](const TilePlace& tile) {
      const int skipped = tile.index * kColumnBlock;
      const Place place{{tile.start + skipped, tile.count - skipped}, block, panel};
      block += stride;
      if (place.block < panels.blocks) body(place, min(run, panels.across - panel));
    });
  }
}

// Each thread has room in shared memory for its part of one more block, which only it reads and writes.
template <int kTeams>
class SpareBlock {
 public:
  static constexpr int kTeamBytes = sizeof(Team::Storage) + Team::kThreads * 8 * sizeof(uint4);

  __device__ uint4& row(int i) const { return first_[i * kTeams * Team::kThreads]; }

 private:
  uint4* first_ =
      reinterpret_cast<uint4*>(gpu::shared_memory() + kTeams * sizeof(Team::Storage)) + threadIdx.x;
};

struct QuantizeArgs {
  GroupList list;
  const std::byte* from;
  unsigned row_step;
  Matrix from_scales;
  const int* indices;
  int width;
  Destination to;
};

constexpr int kQuantizeTeams = 3;

// The next panel's values arrive while it encodes one.
template <DType kType, bool kFromFp8>
__device__ __forceinline__ void quantize_run(const QuantizeArgs& args, const Team& team, Place place,
                                             int count) {
  constexpr int kSize = kFromFp8 ? 1 : 2;
  const SpareBlock<kQuantizeTeams> arriving;
  const int own_rows = place.rows.count - Team::first_row();
  // That of row lane % 8. The others come by shuffle.
  const int own = min(place.own_row(gpu::lane_index() % 8), place.rows.start + place.rows.count - 1);
  const unsigned source = args.indices != nullptr ? args.indices[own] : own;
  float next_scale = 0;
  const auto fetch = [&](int panel) {
    const int column = panel * kPanelColumns + Team::first_column();
    const int bytes = max(min(args.width - column, 8), 0) * kSize;
    const std::byte* from = args.from + (bytes > 0 ? column * kSize : 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint64_t row = __shfl_sync(gpu::kAllLanes, source, i, 8);
      gpu::copy_async<8 * kSize>(gpu::shared_address(&arriving.row(i)), from + row * args.row_step,
                                 i < own_rows ? bytes : 0);
    }
    gpu::commit_copies();
    if constexpr (kFromFp8) next_scale = args.from_scales.row(source).at<float>(panel);
  };
  fetch(place.panel);
#pragma unroll 1
  for (; count > 0; --count, ++place.panel) {
    Block<kType> block;
    gpu::await_copies<0>();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kFromFp8) {
        gpu::Vec8 values;
        gpu::decode_e4m3(reinterpret_cast<const uint2&>(arriving.row(i)), values);
        const float scale = __shfl_sync(gpu::kAllLanes, next_scale, i, 8);
#pragma unroll
        for (float& value : values) value *= scale;
        block.rows[i] = gpu::pack_vec8<kType>(values);
      } else {
        block.rows[i] = arriving.row(i);
      }
    }
    if (count > 1) fetch(place.panel + 1);
    if (!kFromFp8 && args.to.codes)
      store_rows(block, args.to, place, args.width - place.panel * kPanelColumns);
    store_columns(block, args.to, place, team);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kQuantizeTeams* Team::kThreads, 1)
    quantize_panels(const __grid_constant__ QuantizeArgs args) {
  gpu::await_previous_kernel();
  const Team team;
  for_each_run<kQuantizeTeams>(args.list, args.to.panels, args.from_scales ? 8 : 2, team,
                               [&](const Place& place, int count) {
                                 args.from_scales ? quantize_run<kType, true>(args, team, place, count)
                                                  : quantize_run<kType, false>(args, team, place, count);
                               });
}

const gpu::Kernel kQuantizeBFloat16(quantize_panels<DType::kBFloat16>);
const gpu::Kernel kQuantizeFloat16(quantize_panels<DType::kFloat16>);

}  // namespace

Operand allocate_operand(std::int64_t capacity, std::int64_t groups, int width, DType dtype, bool with_rows,
                         Device device, const Context& context) {
  const std::int64_t blocks = capacity / kColumnBlock + std::min(groups, capacity);
  Operand made{.columns = Tensor::dense(nullptr, {capacity, width}, dtype, device)};
  made.columns.panels =
      context.allocate({blocks, ceil_div(width, kPanelColumns), sizeof(Panel)}, DType::kUInt8, device);
  if (with_rows) made.rows = scratch_rows(Format::kFp8, dtype, capacity, width, device, context);
  return made;
}

Operand quantize_operand(const Values& from, const std::optional<Tensor>& indices, DType dtype,
                         const Groups& groups, bool with_rows, const Context& context) {
  const gpu::OnDevice on(from.data.device);
  const gpu::Queue queue(from.data.device, context);
  const GroupList list(groups, (indices ? *indices : from.data).shape[0]);
  const auto width = static_cast<int>(width_of(from));
  Values readable = from;
  if (!can_quantize_operand(from)) {
    readable = scratch_rows(Format::kPlain, dtype, list.capacity, width, queue.device, context);
    tokenyard::convert_rows(from, readable, groups, context);
  }
  const Matrix rows(readable.data);
  Operand made = allocate_operand(list.capacity, list.groups, width, dtype, with_rows, queue.device, context);
  (dtype == DType::kBFloat16 ? kQuantizeBFloat16 : kQuantizeFloat16)
      .launch(queue,
              {queue.sms, kQuantizeTeams * Team::kThreads,
               kQuantizeTeams * SpareBlock<kQuantizeTeams>::kTeamBytes},
              {list, rows.data, static_cast<unsigned>(rows.row_step),
               readable.format == Format::kFp8 ? Matrix(from.scales) : Matrix(),
               indices ? indices->as<int>() : nullptr, width, Destination(made)});
  return made;
}

}  // namespace tokenyard::sm90::wgrad
