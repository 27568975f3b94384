// E2M1 to pairs of 16-bit floats, times their scale, exactly.
//
// Moved to the foot of the exponent, an E2M1's bits already are a bfloat16 or a float16, 2^-126 or 2^-14
// times its value. So one multiplication widens it and scales it.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/cuda/device.cuh"
#include "tokenyard/quantize.h"

namespace tokenyard::gpu {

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
      return pack<kType>(scale, scale);
    } else {
      const __half2 scale =
          __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(stored * 0x101), __NV_E4M3);
      if constexpr (!kBFloat16) return same_bits<std::uint32_t>(__half2_raw(scale));
      const float wide = __low2float(scale) * __uint_as_float((127U + 126 - kShrinkBits) << 23);
      return pack<kType>(wide, wide);
    }
  }

  // Values `pair` and `pair` + 4 of `word`. Each merge of signs and magnitudes serves two pairs.
  __device__ static std::uint32_t unpack(std::uint32_t word, int pair, std::uint32_t multiplier) {
    if constexpr (kBFloat16) {
      const std::uint32_t two =
          pair < 2 ? merge<0x88008800U>(word << 8, word << 2) : merge<0x88008800U>(word, word >> 6);
      return times<__nv_bfloat162, __nv_bfloat162_raw>(two << (1 - pair % 2) * 4 & 0x81c081c0U, multiplier);
    } else {
      constexpr std::uint32_t kTwoTo14 = 0x74007400U;
      const std::uint32_t two =
          pair % 2 == 0 ? merge<0x80808080U>(word << 4, word << 1) : merge<0x80808080U>(word, word >> 3);
      return times<__half2, __half2_raw>(
          times<__half2, __half2_raw>(two << (1 - pair / 2) * 8 & 0x8e008e00U, kTwoTo14), multiplier);
    }
  }

 private:
  // As one instruction, which the compiler cannot spread over its uses.
  template <std::uint32_t kSigns>
  __device__ static std::uint32_t merge(std::uint32_t signs, std::uint32_t magnitudes) {
    std::uint32_t merged = 0;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(merged) : "r"(signs), "r"(magnitudes), "n"(kSigns));
    return merged;
  }

  template <class Pair, class Raw>
  __device__ static std::uint32_t times(std::uint32_t a, std::uint32_t b) {
    return same_bits<std::uint32_t>(Raw(__hmul2(Pair(same_bits<Raw>(a)), Pair(same_bits<Raw>(b)))));
  }
};

}  // namespace tokenyard::gpu
