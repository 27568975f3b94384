// How a weight gradient's tile leaves: through shared memory, and then by TMA.
#pragma once

#include "gemm/sm90/wgrad/args.cuh"
// After that, which configures CuTe.
#include <algorithm>
#include <cute/arch/copy_sm90.hpp>

#include "gemm/common/cuda/async_copy.cuh"

namespace tokenyard::sm90::wgrad {

__device__ inline void send_box(const WgradArgs& args, const std::byte* staging, int column, int row,
                                int group) {
  // Each element is added to once, so the sum's order is fixed.
  if (args.accumulate) {
    cute::SM90_TMA_REDUCE_ADD_3D::copy(&args.out, staging, column, row, group);
  } else {
    // The result would otherwise push the operands out of L2.
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], "
        "%5;" ::"l"(&args.out),
        "r"(gpu::shared_address(staging)), "r"(column), "r"(row), "r"(group), "l"(tma::kEvictFirst)
        : "memory");
  }
}

// A warp's lines would be too few columns of a transposed result for a whole line of shared memory. So a
// warpgroup then pools its buffers. Each takes this many rows of the result, in a box for each 128 bytes.
constexpr int transposed_rows(int element_bytes) { return kLineBytes / element_bytes; }

// One warp's results. They leave in parts, each of which fills one of its buffers. TMA cuts them at the
// result's edges.
//
// The tensor cores would stand idle while a 16-bit tile waited for buffers. So with Loop::kHoldsResults, the
// parts for which there is none stay in registers, and flush() sends them during the next tile's main loop.
template <class Loop, DType kType>
class Results {
  using Args = typename Loop::Args;
  static constexpr int kBuffers = Args::kStagingBuffers;
  static constexpr int kParts = kTileColumns * 2 / kLineBytes;  // Of a 16-bit tile.
  static constexpr int kAtOnce = Loop::kHoldsResults ? kBuffers : kParts;
  static constexpr int kPartAccs = kTileColumns / 2 / kParts;

 public:
  __device__ Results(const Args& args, int warp) : args_(args), warp_(warp) {}

  __device__ __forceinline__ void store(const WgradTile& tile, const Acc& acc) {
    group_ = tile.group;
    line_ = tile.line;
    column_ = tile.column;
    if (args_.float_out) return store_floats(acc);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Pairs now;
      Pairs& pairs = part < kAtOnce ? now : held_[part - kAtOnce];
#pragma unroll
      for (int i = 0; i < kPartAccs / 2; ++i)
        pairs[i] = gpu::pack<kType>(acc[part * kPartAccs + 2 * i], acc[part * kPartAccs + 2 * i + 1]);
      if (part < kAtOnce) send_pairs(part, now);
    }
    holds_ = true;
  }

  __device__ __forceinline__ void flush() {
    if (!holds_) return;
    holds_ = false;
#pragma unroll
    for (int part = kAtOnce; part < kParts; ++part) send_pairs(part, held_[part - kAtOnce]);
  }

 private:
  using Pairs = std::uint32_t[kPartAccs / 2];

  __device__ bool transposed() const { return Loop::kGatheringWarps > 0 && args_.transposed; }

  // stage(staging) fills the part's buffer.
  template <int kElementBytes, class Stage>
  __device__ __forceinline__ void send(int part, Stage stage) const {
    constexpr int kColumns = kLineBytes / kElementBytes;
    std::byte* staging = gpu::shared_memory() + (warp_ * kBuffers + part % kBuffers) * kStagingBytes;
    if (gpu::lane_index() == 0) cute::tma_store_wait<kBuffers - 1>();
    __syncwarp();
    stage(staging);
    cute::tma_store_fence();
    __syncwarp();
    if (gpu::lane_index() == 0) {
      send_box(args_, staging, column_ + part * kColumns, line_ + warp_ * kStagingLines, group_);
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  template <int kElementBytes, class Stage>
  __device__ __forceinline__ void send_transposed(int part, Stage stage) const {
    constexpr int kSide = transposed_rows(kElementBytes);  // Of a box.
    const int consumer = warp_ * gpu::kWarp / kWarpgroup;
    const bool sends = threadIdx.x % kWarpgroup == 0;
    std::byte* staging =
        gpu::shared_memory() + (consumer * kBuffers + part % kBuffers) * kWgmmaM * kLineBytes;
    if (sends) cute::tma_store_wait<kBuffers - 1>();
    gpu::sync_threads(1 + consumer, kWarpgroup);
    stage(staging);
    cute::tma_store_fence();
    gpu::sync_threads(1 + consumer, kWarpgroup);
    if (sends) {
#pragma unroll
      for (int first = 0; first < kWgmmaM; first += kSide)
        send_box(args_, staging + first * kLineBytes, line_ + consumer * kWgmmaM + first,
                 column_ + part * kSide, group_);
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  __device__ __forceinline__ void send_pairs(int part, const Pairs& pairs) const {
    const int lane = gpu::lane_index();
    const auto at = [](std::byte* staging, int line, int chunk) -> cute::uint128_t& {
      return *reinterpret_cast<cute::uint128_t*>(staging + gpu::swizzled(line, chunk));
    };
    if (transposed()) {
      return send_transposed<2>(part, [&](std::byte* staging) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          cute::SM90_U16x8_STSM_T::copy(
              pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
              at(staging, 16 * i + lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2));
      });
    }
    send<2>(part, [&](std::byte* staging) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        cute::SM90_U32x4_STSM_N::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
                                      at(staging, lane % 16, 2 * i + lane / 16));
    });
  }

  __device__ __forceinline__ void store_floats(const Acc& acc) const {
    const int lane = gpu::lane_index();
#pragma unroll
    for (int part = 0; part < 2 * kParts; ++part) {
      const float* from = &acc[part * kPartAccs / 2];
      if (transposed()) {
        send_transposed<4>(part, [&](std::byte* staging) {
          std::byte* box = staging + warp_ / 2 % 2 * transposed_rows(4) * kLineBytes + lane / 4 % 4 * 4;
#pragma unroll
          for (int i = 0; i < kPartAccs / 2; ++i) {
            const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
            const int chunk = warp_ % 2 * 4 + i / 2 % 2 * 2 + lane / 16;
            *reinterpret_cast<float*>(box + gpu::swizzled(row, chunk)) = from[i];
          }
        });
        continue;
      }
      send<4>(part, [&](std::byte* staging) {
#pragma unroll
        for (int i = 0; i < kPartAccs / 4; ++i) {
          std::byte* to =
              staging + gpu::swizzled(i % 2 * 8 + lane / 4, i / 2 * 2 + lane / 2 % 2) + lane % 2 * 8;
          *reinterpret_cast<float2*>(to) = {from[2 * i], from[2 * i + 1]};
        }
      });
    }
  }

  const Args& args_;
  int warp_;
  int group_ = 0, line_ = 0, column_ = 0;  // Of the last tile.
  bool holds_ = false;
  Pairs held_[std::max(kParts - kAtOnce, 1)] = {};
};

}  // namespace tokenyard::sm90::wgrad
