// The RowSinks of an FP8 tile. One quantises its results to FP8, and the other stores them in 16 bits.
//
// Results leave through the warp's own two buffers of shared memory, each 16 rows of 128 bytes: by TMA if the
// warp has all 16 rows, and otherwise by plain stores, so that rows in no group stay untouched.
#pragma once

#include <cuda_fp8.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "formats/scaling.h"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm90/fp8_tile.cuh"

namespace tokenyard::sm90 {

inline constexpr int kStagingBytes = kRowUnit * kLineBytes;

// A HalfAcc in 16 bits.
using HalfPairs = std::uint32_t[kHalfWeights / 4];

template <DType kType>
__device__ __forceinline__ void pack_half(const HalfAcc& acc, HalfPairs& pairs) {
#pragma unroll
  for (int i = 0; i < kHalfWeights / 4; ++i) pairs[i] = gpu::pack<kType>(acc[2 * i], acc[2 * i + 1]);
}

// Into two buffers that start at this address.
__device__ __forceinline__ void stage_pairs(const HalfPairs& pairs, std::uint32_t buffers) {
  const std::uint32_t line = buffers + gpu::swizzled(gpu::lane_index() % 16, gpu::lane_index() / 16);
#pragma unroll
  for (int i = 0; i < kHalfWeights / 16; ++i) {
    auto& to = gpu::in_shared<cute::uint128_t>((line ^ i % 4 * 32) + i / 4 * kStagingBytes);
    cute::SM90_U32x4_STSM_N::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3], to);
  }
}

class WarpStaging {
 public:
  using Values = HalfAcc;
  using Place = HalfPlace;

  __device__ WarpStaging(const GemmArgs& args, int /*consumer*/) : all_(args), args_(args.epilogue) {}

  // In whichever 16-bit type `out` has. `map` describes it.
  __device__ __forceinline__ void store_16_bit(const HalfAcc& acc, RowSpan rows, int column,
                                               const Matrix& out, const CUtensorMap* map) const {
    out.dtype == DType::kBFloat16 ? fill_staging<DType::kBFloat16>(acc) : fill_staging<DType::kFloat16>(acc);
    store_staged<2>(rows, column, out, map);
  }

 protected:
  // Waits until earlier stores have read the buffers, and returns their address.
  __device__ std::uint32_t acquire_staging() const {
    if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
    __syncwarp();
    return staging_;
  }

  // Half a tile fills one buffer for each byte of an element.
  template <int kElementBytes>
  __device__ void store_staged(RowSpan rows, int column, const Matrix& out, const CUtensorMap* map) const {
    constexpr int kColumns = kLineBytes / kElementBytes;
    const int lane = gpu::lane_index();
    if (rows.count == kRowUnit) {
      cute::tma_store_fence();
      __syncwarp();
      if (lane == 0) {
#pragma unroll
        for (int buffer = 0; buffer < kElementBytes; ++buffer)
          cute::SM90_TMA_STORE_2D::copy(map, &gpu::in_shared<std::byte>(staging_ + buffer * kStagingBytes),
                                        column + buffer * kColumns, rows.start);
        cute::tma_store_arrive();
      }
    } else {
      __syncwarp();
      constexpr int kChunks = 8 * kElementBytes;
      const int own = column + lane % kChunks * (16 / kElementBytes);
#pragma unroll 1
      for (int row = lane / kChunks; row < rows.count && own < args_.n; row += gpu::kWarp / kChunks) {
        *reinterpret_cast<uint4*>(out.row(rows.start + row).data + own * kElementBytes) =
            gpu::in_shared<uint4>(staging_ + lane % kChunks / 8 * kStagingBytes +
                                  gpu::swizzled(row, lane % 8));
      }
    }
    __syncwarp();
  }

  const GemmArgs& all_;
  const gpu::EpilogueArgs& args_;

 private:
  template <DType kType>
  __device__ __forceinline__ void fill_staging(const HalfAcc& acc) const {
    HalfPairs pairs;
    pack_half<kType>(acc, pairs);
    stage_pairs(pairs, acquire_staging());
  }

  std::uint32_t staging_ = __shfl_sync(
      gpu::kAllLanes, gpu::shared_address(storage().buffers) + consumer_warp() * 2 * kStagingBytes, 0);
};

// Half a tile is one block of scales wide. A row's weight goes into its scale, which may therefore be
// negative.
class QuantizingSink : public WarpStaging {
 public:
  static constexpr bool kCanZeroPadding = false;
  using WarpStaging::WarpStaging;

  __device__ __forceinline__ void store(const HalfAcc& acc, const HalfPlace& place) const {
    const RowSpan rows = place.rows;
    const int column = place.column;
    const int lane = gpu::lane_index();
    const std::uint32_t line = acquire_staging() + gpu::swizzled(row_in_warp(0), 0) + lane % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float amax = 0.0F;
#pragma unroll
      for (int i = 0; i < kHalfWeights / 4; ++i) amax = larger(amax, fabsf(acc[i / 2 * 4 + 2 * h + i % 2]));
      amax = larger(amax, __shfl_xor_sync(gpu::kAllLanes, amax, 1));
      amax = larger(amax, __shfl_xor_sync(gpu::kAllLanes, amax, 2));
      const float scale = least_scale(amax * (1.0F / kLargestE4m3));
      if (lane % 4 == 0 && row_in_warp(h) < rows.count)
        args_.out_scales.row(rows.start + row_in_warp(h)).template at<float>(column / kHalfWeights) =
            scale * place.weights[h];
      const float inverse = __fdividef(1.0F, scale);
#pragma unroll
      for (int j = 0; j < kHalfWeights / 8; ++j) {
        const float2 pair{acc[4 * j + 2 * h] * inverse, acc[4 * j + 2 * h + 1] * inverse};
        gpu::in_shared<std::uint16_t>((line ^ j / 2 * 16) + j % 2 * 8 + h * 8 * kLineBytes) =
            __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
      }
    }
    store_staged<1>(rows, column, args_.out, all_.out);
  }

 private:
  // Unlike fmaxf, it keeps a NaN.
  __device__ static float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

// It stores bfloat16 or float16, whichever `out` has.
class Sink16Bit : public WarpStaging {
 public:
  static constexpr bool kCanZeroPadding = true;
  using WarpStaging::WarpStaging;

  __device__ __forceinline__ void store(HalfAcc& acc, const HalfPlace& place) const {
    if (args_.weighs_results()) {
#pragma unroll
      for (int i = 0; i < kHalfWeights / 2; ++i) acc[i] *= place.weights[i / 2 % 2];
    }
    store_16_bit(acc, place.rows, place.column, args_.out, all_.out);
  }
};

}  // namespace tokenyard::sm90
