// A warp's stage of shared memory: one step of a tile's weights, scales and zero points.
//
// The warp moves a step into its registers, and starts loading the next before it multiplies. So one stage is
// enough to keep a load in flight all the time, and no warp waits for another.
//
// Lane 4g + t multiplies columns 2g and 2g + 1 of both halves, which are its rows j = 2 × half + column % 2.
// It loads the scales of its row t. A row of scales may start on any byte, so it passes through a window
// in aligned chunks of 16.
#pragma once

#include <bit>
#include <cstdint>

#include "formats/decoding.h"
#include "gemm/common/cuda/async_copy.cuh"
#include "layer/cuda/stream_k/batches.cuh"

namespace tokenyard::stream_k {

inline constexpr int kLaneRows = 4;

// The half and the column of the lane's own row, whose scales and bias it loads. Past the last, it repeats
// that.
__device__ inline int own_half() { return gpu::lane_index() / 2 % 2; }
__device__ inline int own_column(const TiledWeights& weights, int tile) {
  const int lane = gpu::lane_index();
  return min(weights.first_column(tile, own_half()) + lane / 4 * 2 + lane % 2, weights.n - 1);
}

// What the lane that owns this lane's row j has.
template <class T>
__device__ T of_row(T value, int j) {
  return __shfl_sync(kAllLanes, value, j, kLaneRows);
}

template <Format kFormat>
class Stage {
 public:
  __device__ explicit Stage(const Args& args) : weights_(args.weights) {
    if (args.evict_weights_first) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy_));
    }
    if (is_int4(kFormat) && !has_zero_points())
      gpu::in_shared<std::uint64_t>(window(1, gpu::lane_index() % kLaneRows)) =
          kDefaultZeroPoint * 0x0101010101010101U;
  }

  // Chooses the tile for the loads that follow. Rows past the last repeat the last 8.
  __device__ __forceinline__ void seek(int expert, int tile) {
#pragma unroll
    for (int i = 0; i < kTileWeights / 8; ++i) {
      const int first = min(weights_.first_column(tile, i / 2) + i % 2 * 8, weights_.n - 8);
      lines_[i] = weights_.halves[i / 2].line(kData, expert, first + gpu::lane_index() / 8).data;
    }
    if constexpr (kFormat != Format::kPlain) {
      const ValueRow own = weights_.halves[own_half()].row(expert, own_column(weights_, tile));
      scales_ = own.scales.data;
      zero_points_ = own.zero_points.data;
      sought_ = true;
    }
  }

  // What lies past the end of a row becomes zeros.
  __device__ __forceinline__ void load(int step) {
    const int lane = gpu::lane_index();
    const int offset = step * kLineBytes + lane % 8 * 16;
    const bool inside = offset < weights_.row_bytes;
#pragma unroll
    for (int row = 0; row < kTileWeights; row += 4) {
      const std::int64_t further = row % 8 * weights_.halves[row / 16].planes.of[kData].row_step;
      copy(first_copy_ + row * kLineBytes, lines_[row / 8] + further + (inside ? offset : 0), inside);
    }
    if constexpr (kFormat != Format::kPlain) {
      const int first = step * step_width(kFormat) >> block_shift();
      const int count = kFormat == Format::kFp8 ? 1 : step_width(kFormat) >> block_shift();
      constexpr int kBytes = scale_bytes(kFormat);
      scales_start_ = load_window(0, scales_, weights_.scale_count * kBytes, first * kBytes, count * kBytes);
      if (has_zero_points())
        zero_points_start_ = load_window(1, zero_points_, weights_.scale_count, first, count);
      sought_ = false;
    }
    gpu::commit_copies();
  }

  __device__ static void await() {
    gpu::await_copies<0>();
    __syncwarp();
  }

  // The lane's 16 bytes in one `part`, 0 or 1, of its row j.
  __device__ uint4 codes(int j, int part) const {
    const int lane = gpu::lane_index();
    return gpu::in_shared<uint4>(address_ + j / 2 * kTileWeights / 2 * kLineBytes +
                                 swizzled(lane / 4 * 2 + j % 2, part * 4 + lane % 4));
  }

  // The block of the first of those, counted from the step's first.
  __device__ int block(int part) const {
    return (part * 4 + gpu::lane_index() % 4) * (step_width(kFormat) / 8) >> block_shift();
  }

  // Where the scale and the zero point of that block of row j are. Whole warps call these.
  __device__ std::uint32_t scale(int j, int block) const {
    return in_window(0, j, scales_start_, block * scale_bytes(kFormat));
  }
  __device__ std::uint32_t zero_point(int j, int block) const {
    return in_window(1, j, zero_points_start_, block);
  }

  __device__ DType scale_dtype() const { return weights_.halves[0].scale_dtype(); }

 private:
  // A quarter warp reads 64 bytes from each of two rows that are two apart.
  __device__ static int swizzled(int row, int chunk) {
    return row * kLineBytes + (chunk ^ (row & 2) * 2) * 16;
  }

  __device__ bool has_zero_points() const { return is_int4(kFormat) && weights_.halves[0].zero_points; }

  __device__ int block_shift() const {
    constexpr int kOwn = std::countr_zero(unsigned{block_width(kFormat)});
    return kFormat == Format::kFp8 || is_int4(kFormat) ? weights_.block_shift : kOwn;
  }

  __device__ std::uint32_t window(int which, int j) const {
    return address_ + kTileWeights * kLineBytes +
           (which * kTileWeights + j * 8 + gpu::lane_index() / 4) * kScaleWindowBytes;
  }

  // L2 fetches the next step too, but for 4-bit weights, where that is slower.
  __device__ void copy(std::uint32_t to, const std::byte* from, bool inside) const {
    asm volatile(
        "{ .reg .pred outside; setp.eq.u32 outside, %2, 0;"
        "cp.async.cg.shared.global.L2::cache_hint.L2::%4B [%0], [%1], 16, outside, %3; }" ::"r"(to),
        "l"(from), "r"(inside ? 1U : 0U), "l"(policy_), "n"(has_4_bits(kFormat) ? 128 : 256)
        : "memory");
  }

  // Brings `bytes` from `offset` in a row of `length` bytes into the lane's own window, and returns where
  // they start there. It loads only chunks that the step before has not. Zeros follow the row.
  __device__ int load_window(int which, const std::byte* row, int length, int offset, int bytes) const {
    const int skew = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kScaleWindowBytes);
    const int first = skew + offset;
    const auto load_chunk = [&](int chunk) {
      const int valid = min(max(skew + length - chunk, 0), 16);
      gpu::copy_async<16>(window(which, gpu::lane_index() % kLaneRows) + chunk % kScaleWindowBytes,
                          row - skew + (valid > 0 ? chunk : skew & 16), valid);
    };
    if (sought_ || first % 16 == 0) load_chunk(first & ~15);
    if (first % 16 + bytes > 16) load_chunk((first & ~15) + 16);
    return first;
  }

  __device__ std::uint32_t in_window(int which, int j, int start, int offset) const {
    return window(which, j) + ((of_row(start, j) + offset) & (kScaleWindowBytes - 1));
  }

  const TiledWeights& weights_;
  std::uint32_t address_ =
      gpu::shared_address(gpu::shared_memory()) + gpu::warp_index() * stage_bytes(kFormat);

  // Held in one register, since CUDA 13.0 assembles a copy that has a cache policy into an illegal
  // instruction if part of its address is in a uniform register.
  std::uint32_t first_copy_ = gpu::held(address_ + swizzled(gpu::lane_index() / 8, gpu::lane_index() % 8));
  std::uint64_t policy_ = 0;

  const std::byte* lines_[kTileWeights / 8] = {};
  const std::byte* scales_ = nullptr;
  const std::byte* zero_points_ = nullptr;
  bool sought_ = false;  // Since the last load.
  int scales_start_ = 0;
  int zero_points_start_ = 0;
};

}  // namespace tokenyard::stream_k
