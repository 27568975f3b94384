// The weights of a swap_ab tile's rows. A thread needs a quarter of them, and loading those as it came to
// them would cost it a cache miss for every 32 rows. So each lane loads one row in 32, and the warp shares
// them.
#pragma once

#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// Whole warps call each of these. Rows past the tile's last repeat it.
template <DType kType, class Loop>
class RowWeights {
  static constexpr int kPerLane = ceil_div(Loop::kTile.max_rows, gpu::kWarp);

  // The main loop then hides the loads. Only float16 always has weights, and only two consumers have the
  // registers.
  static constexpr bool kLoadsEarly = kType == DType::kFloat16 && Loop::kTile.consumers == 2;

 public:
  __device__ __forceinline__ void before_loop(const gpu::EpilogueArgs& args, const Tile& tile) {
    if constexpr (kLoadsEarly) load(args, tile);
  }

  __device__ __forceinline__ void after_loop(const gpu::EpilogueArgs& args, const Tile& tile) {
    if constexpr (!kLoadsEarly) load(args, tile);
  }

  __device__ __forceinline__ bool any_late() const {
    bool late = false;
#pragma unroll
    for (const float weight : own_) late |= gpu::late_factor(weight) != 1.0F;
    return __any_sync(gpu::kAllLanes, late) != 0;
  }

  // factor(weight) for the row of this thread's accumulator i.
  template <class Factor>
  __device__ __forceinline__ float of_acc(int i, Factor factor) const {
    const int first = i / 4 * 8;
    return __shfl_sync(gpu::kAllLanes, factor(own_[first / gpu::kWarp]),
                       first % gpu::kWarp + gpu::lane_index() % 4 * 2 + i % 2);
  }

  // The warp's rows are among the same 32.
  __device__ __forceinline__ float of_row(int row) const {
    float weight = own_[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) weight = row >= i * gpu::kWarp ? own_[i] : weight;
    return __shfl_sync(gpu::kAllLanes, weight, row % gpu::kWarp);
  }

 private:
  __device__ __forceinline__ void load(const gpu::EpilogueArgs& args, const Tile& tile) {
#pragma unroll
    for (float& weight : own_) weight = 1.0F;
    if (!args.row_weights) return;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      own_[i] = args.weight_of(tile.first_row + min(i * gpu::kWarp + gpu::lane_index(), tile.rows - 1));
  }

  float own_[kPerLane] = {};
};

}  // namespace tokenyard::sm90
