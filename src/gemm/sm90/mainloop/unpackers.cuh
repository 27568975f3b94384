// Each format's way from stored weights to wgmma's A operand in 16 bits, with k in its own order.
//
// Of every 8 weights along k, thread t of a quad needs numbers 2t and 2t + 1. With 4 bits, those are byte t
// of a word. So the whole quad loads the same words, and each thread picks its bytes and moves their nibbles
// into the two halves of a register.
#pragma once

#include <cuda_fp8.h>

#include <concepts>
#include <cstdint>

#include "formats/cuda/unpack_4_bit.cuh"
#include "formats/scaling.h"
#include "gemm/sm90/mainloop/scales.cuh"
#include "gemm/sm90/mainloop/weight_lines.cuh"

namespace tokenyard::sm90 {

// What a span's scales become, for both of a thread's weight rows. Each thread of a quad works that out for
// one span, and passes it to the others.
template <int kWords>
struct Multipliers {
  std::uint32_t words[kWords];
};

// Takes one span of weight row h from shared memory to four registers, with two weights in each.
template <class Unpack>
concept SpanUnpacker = requires(const GemmArgs& args, std::uint32_t (*address)(int),
                                const SpanScales (&at)[2], int h, std::uint32_t (&pairs)[4]) {
  { Unpack::kIn } -> std::convertible_to<DType>;
  { Unpack::kResultScale } -> std::convertible_to<float>;  // The weights come out smaller by this.
  { Unpack::kQuadStep } -> std::convertible_to<int>;       // The bytes between what two threads load.
  { Unpack::multipliers(args, at) } -> std::same_as<Multipliers<Unpack::kWords>>;
  // address(i) is that of the span's i-th 16 bytes.
  Unpack::unpack(Unpack::load(address), Unpack::multipliers(args, at), h, pairs);
};

// Arithmetic on two 16-bit floats in a register.
template <DType kType>
struct Pairs {
  using Pair = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162, __half2>;
  using Raw = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162_raw, __half2_raw>;

  __device__ static Pair of(std::uint32_t bits) { return Pair(same_bits<Raw>(bits)); }
  __device__ static std::uint32_t bits(const Pair& pair) { return same_bits<std::uint32_t>(Raw(pair)); }
  __device__ static Pair twice(const Pair& pair, int half) {
    return half == 0 ? Pair(pair.x, pair.x) : Pair(pair.y, pair.y);
  }
};

// Any function of three operands, as one instruction.
template <int kTable>
__device__ std::uint32_t lop3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTable));
  return result;
}
inline constexpr int kAndOr = 0xea;   // (a & b) | c
inline constexpr int kSelect = 0xe4;  // c ? a : b

// As __byte_perm. Each digit of kDigits that is in kOwn counts from this thread's own byte.
template <std::uint32_t kDigits, std::uint32_t kOwn>
__device__ std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high) {
  return permute(low, high, kDigits + kOwn * (gpu::lane_index() % 4));
}

// The low halves of two registers.
__device__ inline std::uint32_t join(std::uint32_t first, std::uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}

// What the formats of 4 bits have in common.
template <DType kType>
struct NibbleUnpacker {
  static constexpr DType kIn = kType;
  static constexpr int kQuadStep = 0;

  struct Codes {
    std::uint32_t words[4];
  };

  template <class Address>
  __device__ static Codes load(Address address) {
    const uint4 codes = gpu::in_shared<uint4>(address(0));
    return {{codes.x, codes.y, codes.z, codes.w}};
  }
};

// Exact, as in formats/cuda/unpack_4_bit.cuh.
template <DType kType, Format kFormat>
struct E2m1Unpacker : NibbleUnpacker<kType> {
  using Codes = typename NibbleUnpacker<kType>::Codes;
  using Scaling = gpu::Unpacker<kType, kFormat>;
  using P = Pairs<kType>;
  static constexpr float kResultScale = static_cast<float>(std::uint64_t{1} << Scaling::kShrinkBits);
  static constexpr int kWords = kSpan / block_width(kFormat);

  // A word for each block, and half of it for each weight row.
  __device__ static Multipliers<kWords> multipliers(const GemmArgs& /*args*/, const SpanScales (&at)[2]) {
    Multipliers<kWords> both;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      both.words[i] = join(Scaling::multiplier(at[0].scale<1, kWords>(0, i)),
                           Scaling::multiplier(at[1].scale<1, kWords>(0, i)));
    }
    return both;
  }

  __device__ static void unpack(const Codes& codes, const Multipliers<kWords>& by, int h,
                                std::uint32_t (&pairs)[4]) {
    constexpr bool kBFloat16 = kType == DType::kBFloat16;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const std::uint32_t multiplier = P::bits(P::twice(P::of(by.words[i / 2 % kWords]), h));
      // Two bytes' nibbles go where Scaling takes two pairs that share their work.
      const std::uint32_t bytes =
          pick_bytes<kBFloat16 ? 0x4004 : 0x4040, 0x1111>(codes.words[i], codes.words[i + 1]);
      const std::uint32_t word = kBFloat16 ? lop3<kSelect>(bytes, bytes << 12, 0xf0000f00U)
                                           : lop3<kSelect>(bytes, bytes << 4, 0xffff0000U);
      pairs[i] = Scaling::unpack(word, kBFloat16 ? 2 : 1, multiplier);
      pairs[i + 1] = Scaling::unpack(word, 3, multiplier);
    }
  }
};

// A nibble in the lowest bits of 128 or 1024 adds itself to that number. So a subtraction gives it less its
// zero point exactly, and only the product with the scale is rounded. The scales have the rows' type.
template <DType kType>
struct Int4Unpacker : NibbleUnpacker<kType> {
  using Codes = typename NibbleUnpacker<kType>::Codes;
  using P = Pairs<kType>;
  static constexpr float kResultScale = 1.0F;
  static constexpr int kWords = 2;
  static constexpr std::uint32_t kBase = kType == DType::kBFloat16 ? 0x43004300U : 0x64006400U;

  // The two scales, and the two zero points plus kBase.
  __device__ static Multipliers<kWords> multipliers(const GemmArgs& args, const SpanScales (&at)[2]) {
    const int shift = args.chunks.span_shift;
    std::uint32_t zero_points[2] = {kDefaultZeroPoint, kDefaultZeroPoint};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (args.chunks.zero_points != 0) zero_points[h] = at[h].zero_point(shift);
    }
    return {
        {join(at[0].scale<2>(shift), at[1].scale<2>(shift)), kBase + join(zero_points[0], zero_points[1])}};
  }

  __device__ static void unpack(const Codes& codes, const Multipliers<kWords>& by, int h,
                                std::uint32_t (&pairs)[4]) {
    const auto scale = P::twice(P::of(by.words[0]), h);
    const auto zero = P::twice(P::of(by.words[1]), h);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The product has a second copy of the byte, 12 bits up.
      const std::uint32_t copies = pick_bytes<0x4440, 1>(codes.words[i], 0) * 0x1001U;
      pairs[i] = P::bits(__hmul2(__hsub2(P::of(lop3<kAndOr>(copies, 0x000f000fU, kBase)), zero), scale));
    }
  }
};

// E4M3 with E8M0 or float32 scales, or with none before the epilogue. It goes by way of float32, so that only
// the product is rounded, and a NaN stays one.
template <DType kType>
struct E4m3Unpacker {
  static constexpr DType kIn = kType;
  static constexpr float kResultScale = 1.0F;
  static constexpr int kQuadStep = 2;
  static constexpr int kWords = 2;

  struct Codes {
    std::uint16_t pairs[4];
  };

  template <class Address>
  __device__ static Codes load(Address address) {
    Codes codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) codes.pairs[i] = gpu::in_shared<std::uint16_t>(address(i / 2) + i % 2 * 8);
    return codes;
  }

  // A float32 for each weight row.
  __device__ static Multipliers<kWords> multipliers(const GemmArgs& args, const SpanScales (&at)[2]) {
    Multipliers<kWords> both;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      both.words[h] = same_bits<std::uint32_t>(1.0F);
      if (args.chunks.scale_size == 4) both.words[h] = at[h].scale<4>(args.chunks.span_shift);
      // E8M0's 0 is 2^-127, and its 255 is a NaN, as is an infinity times 0.
      std::uint32_t exponent = 127;
      if (args.chunks.scale_size == 1) exponent = at[h].scale<1>();
      const float power = __uint_as_float(max(exponent << 23, 1U << 22));
      both.words[h] = __float_as_uint(fmaf(power, __uint_as_float(both.words[h]), power * 0.0F));
    }
    return both;
  }

  __device__ static void unpack(const Codes& codes, const Multipliers<kWords>& by, int h,
                                std::uint32_t (&pairs)[4]) {
    const float scale = __uint_as_float(by.words[h]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes.pairs[i], __NV_E4M3));
      pairs[i] = gpu::pack<kType>(pair.x * scale, pair.y * scale);
    }
  }
};

}  // namespace tokenyard::sm90
