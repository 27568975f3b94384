// The passes of fp8_operands.h. A team takes one panel at a time.
#include <algorithm>

#include "formats/cuda/fp8_block.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/common/cuda/derivative.cuh"
#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/common/fp8_operands.h"
#include "gemm/sm90/wgrad/panel.cuh"

namespace tokenyard::sm90::wgrad {
namespace {

using gpu::Block;
using gpu::Team;

static_assert(gpu::kBlockSide == kColumnBlock && gpu::kBlockSide == kPanelColumns);

struct Place {
  RowSpan rows;  // The count may be more than the block's.
  int block;     // Among those of all the groups.
  int panel;     // Across.

  __device__ int own_row(int i) const { return rows.start + Team::first_row() + i; }
  __device__ int own_column() const { return panel * kPanelColumns + Team::first_column(); }
};

// An Operand, from one of its panels on.
struct Destination {
  Matrix codes, scales;  // Optional.
  Panels panels;
  int first_panel = 0;

  Destination() = default;
  explicit Destination(const Operand& to, int first = 0)
      : codes(to.rows.data), scales(to.rows.scales), panels(to.columns.panels), first_panel(first) {}

  // `width` counts from the block's first column.
  template <DType kType>
  __device__ __forceinline__ void store_rows(const Block<kType>& block, const Place& place, int width) const {
    gpu::BlockCodes found;
    const BlockScale scale = block.encode_rows(found);
    const int panel = first_panel + place.panel;
    if (const int own = gpu::lane_index() % 16; own < min(8, place.rows.count - Team::first_row()))
      scales.row(place.own_row(own)).at<std::uint32_t>(panel) = scale.bits;
    gpu::store_codes(found, codes.row(place.rows.start).data + panel * kPanelColumns, codes.row_step,
                     place.rows.count, width);
  }

  template <DType kType>
  __device__ __forceinline__ void store_columns(const Block<kType>& block, const Place& place,
                                                const Team& team) const {
    Panel& panel = panels.at(place.block, first_panel + place.panel);
    gpu::BlockCodes found;
    block.encode_columns(team, found,
                         [&](int column, float scale) { panel.scales[Panel::scale_index(column)] = scale; });
    const int row = Team::first_column();
    std::byte* lines = panel.lines + Team::first_row() * kLineBytes + row % 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) *reinterpret_cast<uint2*>(lines + gpu::swizzled(i, row / 16)) = found[i];
  }
};

// A team takes up to kRun neighbouring panels of one block at a time, and calls body(the first, count).
template <int kTeams, int kRun, class Body>
__device__ __forceinline__ void for_each_run(const GroupList& list, const Panels& panels, const Team& team,
                                             Body body) {
  const int stride = static_cast<int>(gridDim.x) * kTeams;
  int number = static_cast<int>(blockIdx.x) * kTeams + team.index();
  const int runs = ceil_div(panels.across, kRun);
  gpu::for_each_tile(list, Tiling{kColumnBlock, runs}, number, stride, [&](const TilePlace& tile) {
    const int skipped = tile.index / runs * kColumnBlock;
    const Place place{{tile.start + skipped, tile.count - skipped}, number / runs, number % runs * kRun};
    number += stride;
    if (place.block < panels.blocks) body(place, min(kRun, panels.across - place.panel));
  });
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
      args.to.store_rows(block, place, args.width - place.panel * kPanelColumns);
    args.to.store_columns(block, place, team);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kQuantizeTeams* Team::kThreads, 1)
    quantize_panels(const __grid_constant__ QuantizeArgs args) {
  gpu::await_previous_kernel();
  const Team team;
  for_each_run<kQuantizeTeams, 4>(args.list, args.to.panels, team, [&](const Place& place, int count) {
    args.from_scales ? quantize_run<kType, true>(args, team, place, count)
                     : quantize_run<kType, false>(args, team, place, count);
  });
}

struct DerivativeArgs {
  GroupList list;
  Matrix grad;
  Derivative job;
  Destination d_gate, d_up, intermediate;
};

constexpr int kDerivativeTeams = 2;

template <DType kType>
__global__ void __launch_bounds__(kDerivativeTeams* Team::kThreads, 1)
    differentiate_panels(const __grid_constant__ DerivativeArgs args) {
  gpu::await_previous_kernel();
  const Team team;
  const Derivative& job = args.job;
  const SpareBlock<kDerivativeTeams> waiting;  // There are no registers for a third block.
  for_each_run<kDerivativeTeams, 1>(
      args.list, args.intermediate.panels, team, [&](const Place& place, int /*count*/) {
        const int own_rows = place.rows.count - Team::first_row();
        const auto at = [&](const Matrix& from, int i) {
          return from.row(place.own_row(i)).data + 2 * place.own_column();
        };
        const auto load = [&](const Matrix& from, int i) {
          return i < own_rows ? *reinterpret_cast<const uint4*>(at(from, i)) : uint4{};
        };
#pragma unroll
        for (int i = 0; i < 8; ++i)
          gpu::copy_or_clear_async(gpu::shared_address(&waiting.row(i)),
                                   i < own_rows ? at(args.grad, i) : args.grad.data, i < own_rows);
        gpu::commit_copies();
        Block<kType> gate, up;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          gate.rows[i] = load(job.gate, i);
          up.rows[i] = load(job.up, i);
        }
        const int own = gpu::lane_index() % 8;
        const float weight = own < own_rows ? job.weight_of(place.own_row(own)) : 0.0F;
        float dot = 0;
        gpu::await_copies<0>();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const gpu::DerivativeOutputs found =
              gpu::derive<kType>([](float g, float u) { return gpu::swiglu_partials(g, u); }, waiting.row(i),
                                 {gate.rows[i], up.rows[i], __shfl_sync(gpu::kAllLanes, weight, i, 8)}, 8);
          gate.rows[i] = found.d_gate;
          up.rows[i] = found.d_up;
          waiting.row(i) = found.intermediate;
          if (i == own) dot = found.dot;
        }
        if (job.dots && own < own_rows)
          job.dots.row(place.own_row(own)).at<float>(place.own_column() / kDotColumns) = dot;
        args.d_gate.store_rows(gate, place, kPanelColumns);
        args.d_gate.store_columns(gate, place, team);
        args.d_up.store_rows(up, place, kPanelColumns);
        args.d_up.store_columns(up, place, team);
#pragma unroll
        for (int i = 0; i < 8; ++i) gate.rows[i] = waiting.row(i);
        args.intermediate.store_columns(gate, place, team);
      });
}

const gpu::Kernel kQuantizeBFloat16(quantize_panels<DType::kBFloat16>);
const gpu::Kernel kQuantizeFloat16(quantize_panels<DType::kFloat16>);
const gpu::Kernel kDifferentiateBFloat16(differentiate_panels<DType::kBFloat16>);
const gpu::Kernel kDifferentiateFloat16(differentiate_panels<DType::kFloat16>);

Operand allocate_operand(const GroupList& list, int width, DType dtype, bool with_rows, Device device,
                         const Context& context) {
  const int blocks = list.capacity / kColumnBlock + std::min(list.groups, list.capacity);
  Operand made{.columns = Tensor::dense(nullptr, {list.capacity, width}, dtype, device)};
  made.columns.panels =
      context.allocate({blocks, ceil_div(width, kPanelColumns), sizeof(Panel)}, DType::kUInt8, device);
  if (with_rows) made.rows = scratch_rows(Format::kFp8, dtype, list.capacity, width, device, context);
  return made;
}

}  // namespace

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
  Operand made = allocate_operand(list, width, dtype, with_rows, queue.device, context);
  (dtype == DType::kBFloat16 ? kQuantizeBFloat16 : kQuantizeFloat16)
      .launch(queue,
              {queue.sms, kQuantizeTeams * Team::kThreads,
               kQuantizeTeams * SpareBlock<kQuantizeTeams>::kTeamBytes},
              {list, rows.data, static_cast<unsigned>(rows.row_step),
               readable.format == Format::kFp8 ? Matrix(from.scales) : Matrix(),
               indices ? indices->as<int>() : nullptr, width, Destination(made)});
  return made;
}

Derived differentiate_to_fp8(const Tensor& grad, const Derivative& derivative, bool apart,
                             const Groups& groups, const Context& context) {
  const gpu::OnDevice on(grad.device);
  const gpu::Queue queue(grad.device, context);
  const GroupList list(groups, grad.shape[0]);
  const int width = derivative.width;
  const auto allocate = [&](int columns, bool with_rows) {
    return allocate_operand(list, columns, grad.dtype, with_rows, queue.device, context);
  };
  const Operand first = allocate(apart ? width : 2 * width, true);
  const Operand second = apart ? allocate(width, true) : first;
  const Operand intermediate = allocate(width, false);
  (grad.dtype == DType::kBFloat16 ? kDifferentiateBFloat16 : kDifferentiateFloat16)
      .launch(queue,
              {queue.sms, kDerivativeTeams * Team::kThreads,
               kDerivativeTeams * SpareBlock<kDerivativeTeams>::kTeamBytes},
              {list, Matrix(grad), derivative, Destination(first),
               Destination(second, apart ? 0 : width / kPanelColumns), Destination(intermediate)});
  return {{first, second}, intermediate.columns};
}

}  // namespace tokenyard::sm90::wgrad
