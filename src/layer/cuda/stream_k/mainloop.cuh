// One step of a tile in a warp's registers, and its product with a batch's rows. The weights are mma.sync's A
// operand. They are widened to 16 bits and scaled on their way there, 8 at a time.
#pragma once

#include <cstdint>

#include "formats/cuda/unpack_4_bit.cuh"
#include "formats/cuda/vec8.cuh"
#include "gemm/sm80/mma.cuh"
#include "layer/cuda/stream_k/rows.cuh"
#include "layer/cuda/stream_k/stage.cuh"

namespace tokenyard::stream_k {

// acc[r][c][2 × half + e] is of the batch's row 8r + 2 (lane % 4) + e, and of column 2 (lane / 4) + c of that
// half.
using Acc = float[kMaxBatch / 8][2][4];

// A lane's 16 bytes of one weight row, with their scales. vec8(v) gives four pairs of 16-bit weights.
template <DType kType, Format kFormat>
struct Codes;

template <DType kType>
struct Codes<kType, Format::kPlain> {
  static constexpr float kResultScale = 1.0F;
  uint4 codes;

  __device__ void read_scales(const Stage<Format::kPlain>& /*stage*/, int /*j*/, int /*part*/) {}
  __device__ uint4 vec8(int /*v*/) const { return codes; }
};

template <DType kType, Format kFormat>
  requires(kFormat == Format::kFp8 || kFormat == Format::kMxfp8)
struct Codes<kType, kFormat> {
  static constexpr float kResultScale = 1.0F;
  uint4 codes;
  std::uint32_t stored_scale;

  __device__ void read_scales(const Stage<kFormat>& stage, int j, int part) {
    stored_scale = kFormat == Format::kMxfp8 ? gpu::in_shared<std::uint8_t>(stage.scale(j, stage.block(part)))
                                             : gpu::in_shared<std::uint32_t>(stage.scale(j, 0));
  }

  __device__ uint4 vec8(int v) const {
    const float scale =
        kFormat == Format::kMxfp8 ? gpu::decode_e8m0(stored_scale) : __uint_as_float(stored_scale);
    gpu::Vec8 values;
    gpu::decode_e4m3(v == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w}, values);
#pragma unroll
    for (float& value : values) value *= scale;
    return gpu::pack_vec8<kType>(values);
  }
};

__device__ inline std::uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

template <DType kType, Format kFormat>
  requires(is_e2m1(kFormat))
struct Codes<kType, kFormat> {
  using Unpack = gpu::Unpacker<kType, kFormat>;
  static constexpr float kResultScale = static_cast<float>(std::uint64_t{1} << Unpack::kShrinkBits);
  static constexpr int kBlocks = 32 / block_width(kFormat);
  uint4 codes;
  std::uint32_t multipliers[kBlocks];

  __device__ void read_scales(const Stage<kFormat>& stage, int j, int part) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      multipliers[i] =
          Unpack::multiplier(gpu::in_shared<std::uint8_t>(stage.scale(j, stage.block(part) + i)));
  }

  __device__ uint4 vec8(int v) const {
    const auto pair = [&](int i) {
      return Unpack::unpack(word_of(codes, v), i, multipliers[v * kBlocks / 4]);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

template <DType kType>
struct Codes<kType, Format::kInt4G32> {
  static constexpr float kResultScale = 1.0F;
  uint4 codes;
  std::uint32_t scale;
  std::uint32_t zero;

  __device__ void read_scales(const Stage<Format::kInt4G32>& stage, int j, int part) {
    const int block = stage.block(part);
    const std::uint32_t bits = gpu::in_shared<std::uint16_t>(stage.scale(j, block));
    const float wide = stage.scale_dtype() == DType::kFloat16 ? gpu::unpack<DType::kFloat16>(bits).x
                                                              : gpu::unpack<DType::kBFloat16>(bits).x;
    scale = gpu::pack<kType>(wide, wide);
    zero =
        gpu::Int4Pairs<kType>::biased(gpu::in_shared<std::uint8_t>(stage.zero_point(j, block)) * 0x00010001U);
  }

  __device__ uint4 vec8(int v) const {
    const auto pair = [&](int i) {
      return gpu::Int4Pairs<kType>::unpack(word_of(codes, v) >> 4 * i, zero, scale);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

template <DType kType, Format kFormat>
class Step {
  static constexpr int kVectors = GatheredRows<kType, kFormat>::kVectors;

 public:
  static constexpr float kResultScale = Codes<kType, kFormat>::kResultScale;

  // Waits for the stage, and leaves it free.
  __device__ __forceinline__ explicit Step(const Stage<kFormat>& stage) {
    stage.await();
#pragma unroll
    for (int j = 0; j < kLaneRows; ++j) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        held_[part][j].codes = stage.codes(j, part);
        held_[part][j].read_scales(stage, j, part);
      }
    }
    __syncwarp();
  }

  // With kEights × 8 of the batch's rows. `rows` has their GatheredRows::lane_address().
  template <int kEights>
  __device__ __forceinline__ void multiply(const std::uint32_t (&rows)[kMaxBatch / 8], int step,
                                           Acc& acc) const {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      uint4 b[kEights];
#pragma unroll
      for (int r = 0; r < kEights; ++r)
        b[r] = gpu::in_shared<uint4>(rows[r] + step * 2 * step_width(kFormat) + i * 64);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const uint4 low = held_[i / kVectors][c].vec8(i % kVectors);
        const uint4 high = held_[i / kVectors][2 + c].vec8(i % kVectors);
#pragma unroll
        for (int r = 0; r < kEights; ++r) {
          sm80::mma<kType>(acc[r][c], {low.x, high.x, low.y, high.y}, b[r].x, b[r].y);
          sm80::mma<kType>(acc[r][c], {low.z, high.z, low.w, high.w}, b[r].z, b[r].w);
        }
      }
    }
  }

 private:
  Codes<kType, kFormat> held_[2][kLaneRows];
};

}  // namespace tokenyard::stream_k
