// A warp's epilogue for its 16 rows of an FP8 tile. An activated result leaves as FP8, and any other in 16
// bits.
//
// Results leave through the warp's own patches of shared memory, each 128 bytes wide: by TMA if the warp has
// all 16 rows, and otherwise by plain stores, so that rows in no group stay untouched.
#pragma once

#include <cuda_fp8.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "formats/scaling.h"
#include "gemm/common/activate.h"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::sm90 {

// For 128 weight rows, in the order of Wgmma.
using HalfAcc = float[kHalfWeights / 2];

template <bool kActivated, bool kGated>
class Fp8Epilogue {
 public:
  // The first output column of one half of a tile.
  __device__ static int first_column(const Tile& tile, int half) {
    return (kGated ? tile.column : 2 * tile.column + half) * kHalfWeights;
  }

  // With rows for only one consumer, each takes one half of the weights instead, unless a gate ties the two.
  __device__ static bool takes_one_half(const GemmArgs& args, const Tile& tile) {
    return !kGated && !args.split && tile.rows <= kWgmmaM;
  }

  // The warp's first row in a tile.
  __device__ static int warp_row(const GemmArgs& args, const Tile& tile) {
    return warp() * kRowUnit & (takes_one_half(args, tile) ? kWgmmaM - 1 : 2 * kWgmmaM - 1);
  }

  __device__ explicit Fp8Epilogue(const GemmArgs& args) : all_(args), args_(args.epilogue) {}

  __device__ __forceinline__ void store(HalfAcc (&acc)[2], const Tile& tile, int consumer) {
    const int row = warp_row(all_, tile);
    const Rows rows{tile.first_row + row, min(tile.rows - row, kRowUnit)};
    const bool one_half = takes_one_half(all_, tile);
    const int columns[2] = {first_column(tile, one_half ? consumer : 0),
                            one_half ? args_.n : first_column(tile, 1)};
    if (rows.count <= 0 || columns[0] >= args_.n) return;
    float weights[2] = {1.0F, 1.0F};
    if (args_.row_weights) {
#pragma unroll
      for (int h = 0; h < 2; ++h) weights[h] = args_.weight_of(rows.first + min(own_row(h), rows.count - 1));
    }
    if (args_.bias[0]) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        add_bias(acc[half], args_.bias[kGated ? half : 0], tile.group, columns[half], weights);
    }
    if (args_.weigh_bias_only) weights[0] = weights[1] = 1.0F;
    if constexpr (kActivated) {
      with_activation<kGated, true>(args_.activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < kHalfWeights / 2; ++i) {
          acc[0][i] = activate(acc[0][i], acc[1][i]);
          if constexpr (!kGated) acc[1][i] = activate(acc[1][i], 0.0F);
        }
      });
    }
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half) {
      const int column = columns[half];
      if (column >= args_.n) break;
      if constexpr (kActivated) {
        store_fp8(acc[half], weights, rows, column);
      } else {
        store_16_bits(acc[half], weights, rows, column);
      }
    }
  }

 private:
  static constexpr int kStagingBytes = kRowUnit * kLineBytes;

  struct Rows {
    int first;
    int count;
  };

  __device__ static int warp() { return gpu::warp_index() - kWarpgroup / gpu::kWarp; }
  __device__ static int own_row(int h) { return 8 * h + gpu::lane_index() / 4; }

  __device__ __forceinline__ void add_bias(HalfAcc& acc, const Matrix& bias, int group, int column,
                                           const float (&weights)[2]) const {
    const int lane = gpu::lane_index();
#pragma unroll
    for (int first = 0; first < kHalfWeights; first += gpu::kWarp) {
      const float held = column + first + lane < args_.n ? bias.real(group, column + first + lane) : 0.0F;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = __shfl_sync(gpu::kAllLanes, held, i / 2 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          float& sum = acc[first / 2 + i / 2 * 4 + 2 * h + i % 2];
          sum = fmaf(args_.weigh_bias_only ? weights[h] : 1.0F, value, sum);
        }
      }
    }
  }

  // A row's weight goes into its scale, which may so be negative.
  __device__ __forceinline__ void store_fp8(const HalfAcc& acc, const float (&weights)[2], Rows rows,
                                            int column) {
    const int lane = gpu::lane_index();
    const std::uint32_t line = acquire_staging() + gpu::swizzled(own_row(0), 0) + lane % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float amax = 0.0F;
#pragma unroll
      for (int i = 0; i < kHalfWeights / 4; ++i) amax = larger(amax, fabsf(acc[i / 2 * 4 + 2 * h + i % 2]));
      amax = larger(amax, __shfl_xor_sync(gpu::kAllLanes, amax, 1));
      amax = larger(amax, __shfl_xor_sync(gpu::kAllLanes, amax, 2));
      const float scale = least_scale(amax * (1.0F / kLargestE4m3));
      if (lane % 4 == 0 && own_row(h) < rows.count)
        args_.out_scales.row(rows.first + own_row(h)).template at<float>(column / kHalfWeights) =
            scale * weights[h];
      const float inverse = __fdividef(1.0F, scale);
#pragma unroll
      for (int j = 0; j < kHalfWeights / 8; ++j) {
        const float2 pair{acc[4 * j + 2 * h] * inverse, acc[4 * j + 2 * h + 1] * inverse};
        gpu::in_shared<std::uint16_t>((line ^ j / 2 * 16) + j % 2 * 8 + h * 8 * kLineBytes) =
            __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
      }
    }
    store_staged<1>(rows, column);
  }

  __device__ __forceinline__ void store_16_bits(HalfAcc& acc, const float (&weights)[2], Rows rows,
                                                int column) {
    if (args_.weighs_results()) {
#pragma unroll
      for (int i = 0; i < kHalfWeights / 2; ++i) acc[i] *= weights[i / 2 % 2];
    }
    args_.out.dtype == DType::kBFloat16 ? fill_staging<DType::kBFloat16>(acc)
                                        : fill_staging<DType::kFloat16>(acc);
    store_staged<2>(rows, column);
  }

  template <DType kType>
  __device__ __forceinline__ void fill_staging(const HalfAcc& acc) const {
    std::uint32_t pairs[kHalfWeights / 4];
#pragma unroll
    for (int i = 0; i < kHalfWeights / 4; ++i) pairs[i] = gpu::pack<kType>(acc[2 * i], acc[2 * i + 1]);
    const std::uint32_t line =
        acquire_staging() + gpu::swizzled(gpu::lane_index() % 16, gpu::lane_index() / 16);
#pragma unroll
    for (int i = 0; i < kHalfWeights / 16; ++i) {
      auto& to = gpu::in_shared<cute::uint128_t>((line ^ i % 4 * 32) + i / 4 * kStagingBytes);
      cute::SM90_U32x4_STSM_N::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3], to);
    }
  }

  // Unlike fmaxf, it keeps a NaN.
  __device__ static float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  __device__ std::uint32_t acquire_staging() const {
    if (gpu::lane_index() == 0) cute::tma_store_wait<0>();
    __syncwarp();
    return staging_;
  }

  // Half a tile fills one patch for each byte of an element.
  template <int kElementBytes>
  __device__ void store_staged(Rows rows, int column) const {
    constexpr int kColumns = kLineBytes / kElementBytes;
    const int lane = gpu::lane_index();
    if (rows.count == kRowUnit) {
      cute::tma_store_fence();
      __syncwarp();
      if (lane == 0) {
#pragma unroll
        for (int staging = 0; staging < kElementBytes; ++staging)
          cute::SM90_TMA_STORE_2D::copy(all_.out,
                                        &gpu::in_shared<std::byte>(staging_ + staging * kStagingBytes),
                                        column + staging * kColumns, rows.first);
        cute::tma_store_arrive();
      }
    } else {
      __syncwarp();
      constexpr int kChunks = 8 * kElementBytes;
      const int own = column + lane % kChunks * (16 / kElementBytes);
#pragma unroll 1
      for (int row = lane / kChunks; row < rows.count && own < args_.n; row += gpu::kWarp / kChunks) {
        *reinterpret_cast<uint4*>(args_.out.row(rows.first + row).data + own * kElementBytes) =
            gpu::in_shared<uint4>(staging_ + lane % kChunks / 8 * kStagingBytes +
                                  gpu::swizzled(row, lane % 8));
      }
    }
    __syncwarp();
  }

  const GemmArgs& all_;
  const gpu::EpilogueArgs& args_;
  std::uint32_t staging_ =
      __shfl_sync(gpu::kAllLanes, gpu::shared_address(storage().buffers) + warp() * 2 * kStagingBytes, 0);
};

}  // namespace tokenyard::sm90
