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
#include "formats/cuda/vec8.cuh"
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

// As __byte_perm. Each digit of kDigits that is in kOwn counts from this thread's own byte.
template <std::uint32_t kDigits, std::uint32_t kOwn>
__device__ std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high) {
  return gpu::permute(low, high, kDigits + kOwn * (gpu::lane_index() % 4));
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
  using P = gpu::Pairs<kType>;
  static constexpr float kResultScale = static_cast<float>(std::uint64_t{1} << Scaling::kShrinkBits);
  static constexpr int kWords = kSpan / block_width(kFormat);

  // A word for each block, and half of it for each weight row.
  __device__ static Multipliers<kWords> multipliers(const GemmArgs& /*args*/, const SpanScales (&at)[2]) {
    Multipliers<kWords> both;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      both.words[i] = gpu::join(Scaling::multiplier(at[0].scale<1, kWords>(0, i)),
                                Scaling::multiplier(at[1].scale<1, kWords>(0, i)));
    }
    return both;
  }

  __device__ static void unpack(const Codes& codes, const Multipliers<kWords>& by, int h,
                                std::uint32_t (&pairs)[4]) {
    constexpr bool kBFloat16 = kType == DType::kBFloat16;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const std::uint32_t multiplier = P::twice(by.words[i / 2 % kWords], h);
      // Two bytes' nibbles go where Scaling takes two pairs that share their work.
      const std::uint32_t bytes =
          pick_bytes<kBFloat16 ? 0x4004 : 0x4040, 0x1111>(codes.words[i], codes.words[i + 1]);
      const std::uint32_t word = kBFloat16 ? gpu::lop3<gpu::kSelect>(bytes, bytes << 12, 0xf0000f00U)
                                           : gpu::lop3<gpu::kSelect>(bytes, bytes << 4, 0xffff0000U);
      pairs[i] = Scaling::unpack(word, kBFloat16 ? 2 : 1, multiplier);
      pairs[i + 1] = Scaling::unpack(word, 3, multiplier);
    }
  }
};

// The scales have the rows' type.
template <DType kType>
struct Int4Unpacker : NibbleUnpacker<kType> {
  using Codes = typename NibbleUnpacker<kType>::Codes;
  using P = gpu::Pairs<kType>;
  static constexpr float kResultScale = 1.0F;
  static constexpr int kWords = 2;

  // The two scales, and the two zero points, biased.
  __device__ static Multipliers<kWords> multipliers(const GemmArgs& args, const SpanScales (&at)[2]) {
    const int shift = args.chunks.span_shift;
    std::uint32_t zero_points[2] = {kDefaultZeroPoint, kDefaultZeroPoint};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (args.chunks.zero_points != 0) zero_points[h] = at[h].zero_point(shift);
    }
    return {{gpu::join(at[0].scale<2>(shift), at[1].scale<2>(shift)),
             gpu::Int4Pairs<kType>::biased(gpu::join(zero_points[0], zero_points[1]))}};
  }

  __device__ static void unpack(const Codes& codes, const Multipliers<kWords>& by, int h,
                                std::uint32_t (&pairs)[4]) {
    const auto scale = P::twice(by.words[0], h);
    const auto zero = P::twice(by.words[1], h);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The product has a second copy of the byte, 12 bits up.
      const std::uint32_t copies = pick_bytes<0x4440, 1>(codes.words[i], 0) * 0x1001U;
      pairs[i] = gpu::Int4Pairs<kType>::unpack(copies, zero, scale);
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
      std::uint32_t exponent = 127;
      if (args.chunks.scale_size == 1) exponent = at[h].scale<1>();
      both.words[h] = __float_as_uint(gpu::decode_e8m0(exponent));
      if (args.chunks.scale_size == 4) both.words[h] = at[h].scale<4>(args.chunks.span_shift);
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
