// What the kinds of weights share. Each says how the producer loads a stage of them, and how a consumer
// multiplies it.
#pragma once

#include "gemm/sm90/split_k/rows.cuh"
#include "gemm/tma/cache_hints.cuh"

namespace tokenyard::sm90::split_k {

// Accumulator i is of weight row own_row() + 8 half_of(i), and of the batch's row row_of(i).
template <int kRows>
using Acc = float[kRows / 2];

__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ inline int row_of(int i) { return i / 4 * 8 + gpu::lane_index() % 4 * 2 + i % 2; }

__device__ inline int own_row() {
  return static_cast<int>(threadIdx.x) % kWarpgroup / gpu::kWarp * 16 + gpu::lane_index() / 4;
}

// One half of a tile.
struct Half {
  int expert;
  int tile;
  int index;

  __device__ void advance(const Args& args) {
    if (++index < args.halves) return;
    index = 0;
    ++tile;
  }
};

__device__ inline std::uint64_t weight_policy(const Args& args) {
  return args.evict_weights_first ? tma::kEvictFirst : tma::kEvictNormal;
}

// Of accumulator i's FP8 row, in that line.
template <int kRows>
__device__ float row_scale(const Args& args, int line, int i) {
  const int row = is_wide(kRows) ? row_of(i) : min(row_of(i), args.batch_rows - 1);
  return BatchRows<kRows, DType::kUInt8>::scale(args, row, line);
}

}  // namespace tokenyard::sm90::split_k
