// A number for each of a swap_ab tile's rows. A thread needs a quarter of them, and loading those as it came
// to them would cost it a cache miss for every 32 rows. So each lane loads one row in 32, and the warp shares
// them.
#pragma once

#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// Whole warps call each of these.
template <int kMaxTileRows>
class RowValues {
 public:
  // value_of(row) takes an index among all the rows. Rows past the tile's last repeat it.
  template <class ValueOf>
  __device__ __forceinline__ void load(const Tile& tile, ValueOf value_of) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      own_[i] = value_of(tile.first_row + min(i * gpu::kWarp + gpu::lane_index(), tile.rows - 1));
  }

  // factor(value) for the row of this thread's accumulator i.
  template <class Factor>
  __device__ __forceinline__ float of_acc(int i, Factor factor) const {
    const int first = i / 4 * 8;
    return __shfl_sync(gpu::kAllLanes, factor(own_[first / gpu::kWarp]),
                       first % gpu::kWarp + gpu::lane_index() % 4 * 2 + i % 2);
  }

  // The warp's rows are among the same 32.
  __device__ __forceinline__ float of_row(int row) const {
    float value = own_[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) value = row >= i * gpu::kWarp ? own_[i] : value;
    return __shfl_sync(gpu::kAllLanes, value, row % gpu::kWarp);
  }

 protected:
  static constexpr int kPerLane = ceil_div(kMaxTileRows, gpu::kWarp);
  float own_[kPerLane] = {};
};

// The rows' weights, which are 1 if there are none.
template <DType kType, class Loop>
class RowWeights : public RowValues<Loop::kTile.max_rows> {
  // The main loop then hides the loads. Only float16 always has weights, and only two consumers have the
  // registers.
  static constexpr bool kLoadsEarly = kType == DType::kFloat16 && Loop::kTile.consumers == 2;

 public:
  __device__ __forceinline__ void before_loop(const gpu::EpilogueArgs& args, const Tile& tile) {
    if constexpr (kLoadsEarly) load_weights(args, tile);
  }

  __device__ __forceinline__ void after_loop(const gpu::EpilogueArgs& args, const Tile& tile) {
    if constexpr (!kLoadsEarly) load_weights(args, tile);
  }

  __device__ __forceinline__ bool any_late() const {
    bool late = false;
#pragma unroll
    for (const float weight : this->own_) late |= gpu::late_factor(weight) != 1.0F;
    return __any_sync(gpu::kAllLanes, late) != 0;
  }

 private:
  __device__ __forceinline__ void load_weights(const gpu::EpilogueArgs& args, const Tile& tile) {
#pragma unroll
    for (float& weight : this->own_) weight = 1.0F;
    if (args.row_weights) this->load(tile, [&](int row) { return args.weight_of(row); });
  }
};

}  // namespace tokenyard::sm90
