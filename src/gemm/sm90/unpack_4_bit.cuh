// E2M1 to pairs of 16-bit floats, times their scale, exactly.
//
// Moved to the foot of the exponent, an E2M1's bits already are a bfloat16 or a float16, 2^-126 or 2^-14
// times its value. So one multiplication widens it and scales it.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/cuda/device.cuh"
#include "tokenyard/quantize.h"

namespace tokenyard::sm90 {

template <DType kType, Format kFormat>
struct Unpacker {
  static constexpr bool kBFloat16 = kType == DType::kBFloat16;

  // bfloat16 cannot hold 2^126 times a scale, so the weights come out smaller by this, and the epilogue makes
  // up.
  static constexpr int kShrinkBits = kBFloat16 ? 32 : 0;

  // What a stored scale multiplies by, twice.
  __device__ static std::uint32_t multiplier(std::uint32_t stored) {
    if constexpr (kFormat == Format::kMxfp4 && kBFloat16) {
      // It saturates to infinity, which also stands in for E8M0's NaN.
      return min(stored + 126 - kShrinkBits, 0xffU) * 0x00800080U;
    } else if constexpr (kFormat == Format::kMxfp4) {
      const float scale = __uint_as_float(stored << 23);
      return gpu::pack<kType>(scale, scale);
    } else {
      const __half2 scale =
          __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(stored * 0x101), __NV_E4M3);
      if constexpr (!kBFloat16) return same_bits<std::uint32_t>(__half2_raw(scale));
      const float wide = __low2float(scale) * __uint_as_float((127U + 126 - kShrinkBits) << 23);
      return gpu::pack<kType>(wide, wide);
    }
  }

  // The two values in one byte of `word`.
  __device__ static std::uint32_t unpack(std::uint32_t word, int byte, std::uint32_t multiplier) {
    // Each half gets one code in bits 4 to 7, and copies of its sign above them.
    std::uint32_t halves = 0;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(halves) : "r"(word << 4), "r"(word), "r"(0xc480 + 0x1111 * byte));
    if constexpr (kBFloat16) {
      return times<__nv_bfloat162, __nv_bfloat162_raw>(halves << 2 & 0x81c081c0U, multiplier);
    } else {
      constexpr std::uint32_t kTwoTo14 = 0x74007400U;
      return times<__half2, __half2_raw>(times<__half2, __half2_raw>(halves << 5 & 0x8e008e00U, kTwoTo14),
                                         multiplier);
    }
  }

 private:
  template <class Pair, class Raw>
  __device__ static std::uint32_t times(std::uint32_t a, std::uint32_t b) {
    return same_bits<std::uint32_t>(Raw(__hmul2(Pair(same_bits<Raw>(a)), Pair(same_bits<Raw>(b)))));
  }
};

}  // namespace tokenyard::sm90
