// 4-bit weights to pairs of 16-bit floats, times their scale.
//
// Moved to the foot of the exponent, an E2M1's bits already are a bfloat16 or a float16, 2^-126 or 2^-14
// times its value. So one multiplication widens it and scales it, exactly.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/cuda/bits.cuh"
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

  // The same for the two stored scales in the low bytes of `stored`, once each.
  __device__ static std::uint32_t multipliers(std::uint32_t stored) {
    if constexpr (kFormat == Format::kMxfp4 && kBFloat16) {
      return __viaddmin_u16x2(__byte_perm(stored, 0, 0x4140), (126 - kShrinkBits) * 0x00010001U, 0x00ff00ffU)
             << 7;
    } else if constexpr (kFormat == Format::kMxfp4) {
      return pack<kType>(__uint_as_float((stored & 0xffU) << 23), __uint_as_float((stored & 0xff00U) << 15));
    } else {
      const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(stored), __NV_E4M3);
      if constexpr (!kBFloat16) return same_bits<std::uint32_t>(__half2_raw(scales));
      const float2 wide = __half22float2(scales);
      return Pairs<kType>::times(pack<kType>(wide.x, wide.y), (127U + 126 - kShrinkBits) * 0x00800080U);
    }
  }

  // Values `pair` and `pair` + 4 of `word`. Each merge of signs and magnitudes serves two pairs.
  __device__ static std::uint32_t unpack(std::uint32_t word, int pair, std::uint32_t multiplier) {
    using P = Pairs<kType>;
    if constexpr (kBFloat16) {
      const std::uint32_t two = pair < 2 ? lop3<kSelect>(word << 8, word << 2, 0x88008800U)
                                         : lop3<kSelect>(word, word >> 6, 0x88008800U);
      return P::times(two << (1 - pair % 2) * 4 & 0x81c081c0U, multiplier);
    } else {
      constexpr std::uint32_t kTwoTo14 = 0x74007400U;
      const std::uint32_t two = pair % 2 == 0 ? lop3<kSelect>(word << 4, word << 1, 0x80808080U)
                                              : lop3<kSelect>(word, word >> 3, 0x80808080U);
      return P::times(P::times(two << (1 - pair / 2) * 8 & 0x8e008e00U, kTwoTo14), multiplier);
    }
  }
};

// A nibble in the lowest bits of 128 or 1024 adds itself to that number. So a subtraction gives it less its
// zero point exactly, and only the product with the scale is rounded.
template <DType kType>
struct Int4Pairs {
  static constexpr std::uint32_t kBase = kType == DType::kBFloat16 ? 0x43004300U : 0x64006400U;

  // `zero_points` has one in each half.
  __device__ static std::uint32_t biased(std::uint32_t zero_points) { return kBase + zero_points; }

  // The lowest nibble of each half of `codes`.
  __device__ static std::uint32_t unpack(std::uint32_t codes, std::uint32_t biased_zero_points,
                                         std::uint32_t scales) {
    using P = Pairs<kType>;
    return P::times(P::minus(lop3<kAndOr>(codes, 0x000f000fU, kBase), biased_zero_points), scales);
  }
};

}  // namespace tokenyard::gpu
