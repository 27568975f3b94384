// The Epilogue of an FP8 tile that applies plain SwiGLU's derivative, and quantises what it gives: the
// gradients both ways, and the intermediate down its columns. Half a tile is one block, and the two consumers
// are the team that encodes it.
#pragma once

#include "gemm/common/cuda/derivative.cuh"
#include "gemm/sm90/epilogue/fp8_sinks.cuh"
#include "gemm/sm90/fp8_derivative.h"
#include "gemm/sm90/wgrad/encode.cuh"

namespace tokenyard::sm90 {

// Takes a warp's 16 rows of half a tile, and hands them out as a team holds them. It shares its memory with
// the team's storage.
template <DType kType>
class TeamSink {
 public:
  static constexpr bool kCanZeroPadding = false;
  using Values = HalfPairs;
  using Place = int;  // The warp's first row in the tile.

  __device__ TeamSink(const GemmArgs& /*args*/, int /*consumer*/) {}

  __device__ __forceinline__ void store(const HalfPairs& pairs, int row) const {
    stage_pairs(pairs, buffers_of(row));
  }

  __device__ __forceinline__ void load(gpu::Block<kType>& block, int own_rows) const {
    const int row = gpu::Team::first_row(), chunk = gpu::Team::first_column() / 8;
    const std::uint32_t buffer = buffers_of(row) + chunk / 8 * kStagingBytes + row % kRowUnit * kLineBytes;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      block.rows[i] = i < own_rows ? gpu::in_shared<uint4>(buffer + gpu::swizzled(i, chunk % 8)) : uint4{};
  }

 private:
  __device__ static std::uint32_t buffers_of(int row) {
    return gpu::shared_address(storage().buffers) + row / kRowUnit * 2 * kStagingBytes;
  }
};

template <DType kType>
class Fp8DerivativeEpilogue {
  using Layout = Fp8Tile<false>;
  using Block = gpu::Block<kType>;
  using Team = gpu::Team;

  struct Storage {
    Team::Storage team;
    Team::Columns gate, up, intermediate;
  };
  static_assert(Team::kThreads == kFp8.consumers * kWarpgroup && sizeof(Storage) <= kFp8.staging_bytes);

  __device__ static Storage& shared() { return *reinterpret_cast<Storage*>(gpu::shared_memory()); }

 public:
  __device__ Fp8DerivativeEpilogue(const GemmArgs& args, int consumer)
      : args_(static_cast<const Fp8DerivativeArgs&>(args)), consumer_(consumer) {}

  // The main loop has no registers for the preactivation, and prefetching it to L2 made the kernel slower.
  __device__ void begin(const Tile& /*tile*/) const {}

  __device__ __forceinline__ void finish(HalfAcc (&acc)[2], const Tile& tile, TeamSink<kType>& sink) const {
    const Derivative& job = args_.derivative;
    const int panels = min(args_.epilogue.n / kHalfWeights, 2 * tile.column + 2);
    wgrad::Place place{{tile.first_row, tile.rows}, 0, 2 * tile.column};
    if (place.panel >= panels) return;
    const Team team(0);
    const bool one_half = Layout::takes_one_half(args_, tile);
    HalfPairs pairs;
    const auto hand_over = [&](int half) {
      team.sync();
      if (!one_half || consumer_ == half) sink.store(pairs, Layout::warp_row(args_, tile));
    };
    pack_half<kType>(acc[0], pairs);
    hand_over(0);
    Block gate, up, grad;
    load(gate, job.gate, place);
    if (!one_half) pack_half<kType>(acc[1], pairs);
    load(up, job.up, place);
    const int own = gpu::lane_index() % 8;
    const float weight = own < place.own_rows() ? job.weight_of(place.own_row(own)) : 0.0F;
    const int start = args_.list.starts.row(tile.group).template at<int>(0);
    place.block = wgrad::blocks_before(args_.list, tile.group) + (tile.first_row - start) / kColumnBlock;
    if (place.block >= args_.intermediate.panels.blocks) return;
#pragma unroll 1
    for (;; ++place.panel) {
      // Or the compiler would keep every row's address in registers, from one half to the next.
      place.rows = {static_cast<int>(gpu::held(place.rows.start)),
                    static_cast<int>(gpu::held(place.rows.count))};
      const wgrad::Place next{place.rows, place.block, place.panel + 1};
      team.sync();
      sink.load(grad, place.own_rows());
      derive(grad, gate, up, weight, place);
      team.sync();
      find_column_scales(gate, up, grad, place, team);
      wgrad::store_rows(gate, args_.d_gate, place, kHalfWeights);
      team.sync();
      wgrad::store_lines(gate, shared().gate, wgrad::panel_of(args_.d_gate, place), team);
      if (next.panel < panels) load(gate, job.gate, next);
      wgrad::store_rows(up, args_.d_up, place, kHalfWeights);
      team.sync();
      wgrad::store_lines(up, shared().up, wgrad::panel_of(args_.d_up, place), team);
      if (next.panel < panels) load(up, job.up, next);
      team.sync();
      wgrad::store_lines(grad, shared().intermediate, wgrad::panel_of(args_.intermediate, place), team);
      if (next.panel == panels) break;
      hand_over(1);
    }
  }

 private:
  // Rows past the last repeat it. Their weight is zero.
  __device__ __forceinline__ static void load(Block& block, const Matrix& from, const wgrad::Place& place) {
    const std::byte* first = from.data + 2 * place.own_column();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned row = min(place.own_row(i), place.rows.start + place.rows.count - 1);
      block.rows[i] =
          *reinterpret_cast<const uint4*>(first + std::uint64_t{row} * static_cast<unsigned>(from.row_step));
    }
  }

  // In place: `grad` becomes the intermediate, and the other two their own gradients.
  __device__ __forceinline__ void derive(Block& grad, Block& gate, Block& up, float weight,
                                         const wgrad::Place& place) const {
    const int own = gpu::lane_index() % 8;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const gpu::DerivativeOutputs found =
          gpu::derive<kType>([](float g, float u) { return gpu::swiglu_partials(g, u); }, grad.rows[i],
                             {gate.rows[i], up.rows[i], __shfl_sync(gpu::kAllLanes, weight, i, 8)}, 8);
      gate.rows[i] = found.d_gate;
      up.rows[i] = found.d_up;
      grad.rows[i] = found.intermediate;
      if (i == own) dot = found.dot;
    }
    if (const Matrix& dots = args_.derivative.dots; dots && own < place.own_rows())
      dots.row(place.own_row(own)).at<float>(place.own_column() / kDotColumns) = dot;
  }

  // All three at once, so that the team waits for one division and not for three.
  __device__ __forceinline__ void find_column_scales(Block& gate, Block& up, const Block& intermediate,
                                                     const wgrad::Place& place, const Team& team) const {
    gate.post_amaxes(shared().gate);
    up.post_amaxes(shared().up);
    intermediate.post_amaxes(shared().intermediate);
    gate.pin();
    up.pin();
    team.sync();
    const int column = Team::thread() % kHalfWeights;
    const bool first = Team::thread() < kHalfWeights;
    const auto find = [&](const wgrad::Destination& to, Team::Columns& columns) {
      wgrad::panel_of(to, place).scales[wgrad::Panel::scale_index(column)] =
          Block::find_scale(columns, column);
    };
    find(first ? args_.d_gate : args_.d_up, first ? shared().gate : shared().up);
    if (first) find(args_.intermediate, shared().intermediate);
  }

  const Fp8DerivativeArgs& args_;
  int consumer_;
};

}  // namespace tokenyard::sm90
