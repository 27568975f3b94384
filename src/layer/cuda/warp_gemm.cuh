// One warp multiplies 16 weight rows by up to 8 rows. It streams both through a ring of its own, and sums k
// in the order of the grouped GEMM.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/common/few_tokens.h"
#include "gemm/sm80/mma.cuh"

namespace tokenyard::gpu {

// Half of a warp's weight rows: 8 of them, `step` bytes apart.
struct WeightRows {
  const std::byte* first;
  std::int64_t step;
};

class WarpGemm {
 public:
  static constexpr int kWeights = kWarpTileWeights;

  TY_HD static int ring_bytes(int max_rows) { return kStages * (kWeights + max_rows) * kPitch; }

  // Lane j gives the address of row j, of which there are `rows`.
  __device__ WarpGemm(int max_rows, int k, WeightRows low, WeightRows high, const std::byte* row, int rows)
      : ring_(shared_address(shared_memory()) + warp_index() * ring_bytes(max_rows)),
        stage_bytes_(ring_bytes(max_rows) / kStages),
        line_bytes_(2 * k),
        halves_{low, high},
        row_(row),
        rows_(rows) {
    // Weights are read once, so they should not push anything else out of L2.
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
  }

  // It reads no rows, so it may run before they exist.
  __device__ void begin() const {
    for (int step = 0; step < kStages; ++step) load_weights(step, step);
  }

  // Accumulator 2h + j is of weight row 8h + lane / 4, and row 2 × (lane % 4) + j.
  template <DType kType>
  __device__ void finish(float (&acc)[4]) const {
    const int lane = lane_index();
    for (int step = 0; step < kStages; ++step) load_rows(step, step);
    commit_copies();
    await_copies<0>();
    const std::uint32_t weights = lane % 16 * kPitch + lane / 16 * 16;
    const std::uint32_t rows = (kWeights + min(lane % 8, rows_ - 1)) * kPitch + lane / 8 * 16;
    const int steps = ceil_div(line_bytes_, kStepBytes);
    for (int step = 0, stage = 0; step < steps; ++step, stage = stage + 1 == kStages ? 0 : stage + 1) {
      await_copies<kStages - 1>();
      __syncwarp();
#pragma unroll
      for (int offset = 0; offset < kStepBytes; offset += 64) {
        std::uint32_t a[2][4], b[4];
        load_matrices(a[0], at(stage) + weights + offset);
        load_matrices(a[1], at(stage) + weights + offset + 32);
        load_matrices(b, at(stage) + rows + offset);
        sm80::mma<kType>(acc, a[0], b[0], b[1]);
        sm80::mma<kType>(acc, a[1], b[2], b[3]);
      }
      __syncwarp();
      load_weights(step + kStages, stage);
      load_rows(step + kStages, stage);
      commit_copies();
    }
  }

 private:
  static constexpr int kStages = kWarpStages;
  static constexpr int kStepBytes = 2 * kWarpTileK;
  static constexpr int kPitch = kStepBytes + 16;  // So that 8 rows can be read at once.

  __device__ std::uint32_t at(int stage) const { return ring_ + stage * stage_bytes_; }

  // Half a warp copies a step of one line. What lies past its end becomes zeros.
  __device__ void copy(int step, std::uint32_t to, const std::byte* line, bool once) const {
    const int chunk = lane_index() % 16 * 16;
    const int offset = step * kStepBytes + chunk;
    const bool inside = offset < line_bytes_;
    if (!once) return copy_async<16>(to + chunk, inside ? line + offset : line, inside ? 16 : 0);
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to + chunk),
        "l"(inside ? line + offset : line), "r"(inside ? 16 : 0), "l"(policy_)
        : "memory");
  }

  __device__ void load_weights(int step, int stage) const {
    if (step * kStepBytes >= line_bytes_) return;
#pragma unroll
    for (int pair = 0; pair < kWeights; pair += 2) {
      const int row = pair + lane_index() / 16;
      const WeightRows& half = halves_[pair / 8];
      copy(step, at(stage) + row * kPitch, half.first + row % 8 * half.step, true);
    }
  }

  __device__ void load_rows(int step, int stage) const {
    if (step * kStepBytes >= line_bytes_) return;
    for (int pair = 0; pair < rows_; pair += 2) {
      const int row = pair + lane_index() / 16;
      const auto line = __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(row_), row);
      if (row < rows_)
        copy(step, at(stage) + (kWeights + row) * kPitch, same_bits<const std::byte*>(line), false);
    }
  }

  std::uint32_t ring_;
  int stage_bytes_;
  int line_bytes_;
  WeightRows halves_[2];
  const std::byte* row_;
  int rows_;
  std::uint64_t policy_ = 0;
};

}  // namespace tokenyard::gpu
