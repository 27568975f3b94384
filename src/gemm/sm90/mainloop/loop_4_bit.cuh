// The main loop for 4-bit weights, as checkpoints store them. Each thread unpacks its part of wgmma's A
// operand in registers.
//
// wgmma gives a thread every fourth pair along k, but 32 neighbouring weights are far cheaper to unpack: they
// are one load and have one scale. A sum does not care about the order of k, so instead of the many weights,
// two warps permute_rows the few rows to match.
#pragma once

#include "gemm/sm90/mainloop/swap_ab.cuh"
// After swap_ab.cuh, which configures CuTe.
#include "formats/cuda/unpack_4_bit.cuh"
#include "gemm/sm90/mainloop/scales_4_bit.cuh"

namespace tokenyard::sm90 {

template <DType kType, Format kFormat, WeightLayout kLayout>
class KLoop4Bit {
  using Unpack = gpu::Unpacker<kType, kFormat>;
  using Reader = ScaleChunkReader<kFormat, kLayout>;

 public:
  static constexpr DType kIn = kType;
  static constexpr TileConfig kTile = k4Bit;
  static constexpr int kRowStep = 8;  // With so few rows, padding would be much of the tensor cores' work.
  static constexpr float kResultScale = static_cast<float>(std::uint64_t{1} << Unpack::kShrinkBits);
  using Scales = ScaleChunkLoader<kFormat, kLayout>;

  // In `rows` of a stage's rows from `first`, a multiple of 8, pair j of chunk 4t + q becomes word t of chunk
  // 4q + j. A chunk is 8 values, and its pair j is values j and j + 4, as in the unpacking. A whole warp
  // calls it.
  __device__ static void permute_rows(const GemmArgs& args, const Pipeline& pipeline, int first, int rows) {
    const int row = gpu::lane_index() % 8;
    const int q = gpu::lane_index() / 8;
    const std::uint32_t second_line = args.tiling.max_rows * kLineBytes;
    std::uint32_t from = line_of(args, pipeline, 0) + gpu::swizzled(row, q);
    std::uint32_t to = line_of(args, pipeline, q / 2) + gpu::swizzled(row, q % 2 * 4);
    from += first * kLineBytes;
    to += first * kLineBytes;
    const auto move = [&](auto runs) {
      uint4 held[runs()][4];
#pragma unroll
      for (int i = 0; i < 4 * runs(); ++i) {
        held[i / 4][i % 4] =
            gpu::in_shared<uint4>((from ^ i % 2 * 64) + i % 4 / 2 * second_line + i / 4 * 8 * kLineBytes);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * runs(); ++i) {
        const auto pair = [&](int t) {
          const uint4& chunk = held[i / 4][t];
          const std::uint32_t halves = i % 2 == 0 ? 0x5410 : 0x7632;
          return i % 4 < 2 ? __byte_perm(chunk.x, chunk.z, halves) : __byte_perm(chunk.y, chunk.w, halves);
        };
        gpu::in_shared<uint4>((to ^ i % 4 * 16) + i / 4 * 8 * kLineBytes) = {pair(0), pair(1), pair(2),
                                                                             pair(3)};
      }
      from += runs() * 8 * kLineBytes;
      to += runs() * 8 * kLineBytes;
    };
#pragma unroll 1
    for (; rows > 8; rows -= 16) move(cute::_2{});
    if (rows > 0) move(cute::_1{});
  }

  __device__ KLoop4Bit(const GemmArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  __device__ void begin(const Tile& tile) {
    const int row = consumer_ * kWgmmaM + static_cast<int>(threadIdx.x) % kWarpgroup / gpu::kWarp * 16 +
                    gpu::lane_index() / 4;
    reader_.begin(args_, tile, row);
    // Lines of 64 bytes, under TMA's swizzle for that width.
    codes_offset_ = gpu::held(row * kTile.weight_line_bytes + (gpu::lane_index() % 4 ^ row / 2 % 4) * 16);
  }

  // Where there are registers for it, the second line is unpacked while the first is multiplied.
  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply(Pipeline& pipeline, Acc& acc) {
    using Mma = Wgmma<Element<kType>, kRows>;
    constexpr int kAhead = kRows <= 48 ? 1 : 0;
    int step = 0;
#pragma unroll 1
    do {
      reader_.enter(args_, step);
      pipeline.await_full();
      const Packed packed = read(pipeline, step);
      Fragments fragments[1 + kAhead];
      Mma::pin(acc);
#pragma unroll
      for (int line = 0; line < kTile.row_lines; ++line) {
        unpack_line(packed, line, fragments[line * kAhead]);
        const std::uint64_t rows = descriptor(line_of(args_, pipeline, line));
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k)
          Mma::from_registers(acc, fragments[line * kAhead][k], rows + k * kDescriptorStep,
                              step == 0 && line == 0 && k == 0);
        cute::warpgroup_commit_batch();
        if (line >= kAhead) cute::warpgroup_wait<0>();
      }
      Mma::pin(acc);
      pipeline.release(pipeline.stage());
      pipeline.advance();
    } while (++step < args_.k_steps);
    // So that the loop above need not keep them.
#pragma unroll
    for (int i = kRows / 2; i < kTile.max_rows / 2; ++i) acc[i] = 0.0F;
  }

 private:
  using Fragments = std::uint32_t[4][4];  // For one line of the rows.

  // A stage's 32 weights in each of this thread's two weight rows.
  struct Packed {
    uint4 codes[2];
    std::uint32_t multipliers[2][Reader::kOwn];
  };

  __device__ static std::uint32_t line_of(const GemmArgs& args, const Pipeline& pipeline, int line) {
    return pipeline.operands() + kTile.weight_bytes() + line * args.tiling.max_rows * kLineBytes;
  }

  __device__ __forceinline__ Packed read(const Pipeline& pipeline, int step) const {
    Packed packed;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      packed.codes[h] =
          gpu::in_shared<uint4>(pipeline.operands() + codes_offset_ + 8 * h * kTile.weight_line_bytes);
#pragma unroll
      for (int i = 0; i < Reader::kOwn; ++i)
        packed.multipliers[h][i] = Unpack::multiplier(reader_.read(pipeline, step, h, i));
    }
    return packed;
  }

  __device__ __forceinline__ static void unpack_line(const Packed& packed, int line, Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int h = i % 2;
      const int pair = line * 8 + i / 2;
      const uint4& codes = packed.codes[h];
      const std::uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
      std::uint32_t& fragment = fragments[i / 4][i % 4];
      fragment =
          Unpack::unpack(words[pair / 4], pair % 4, packed.multipliers[h][2 * pair / block_width(kFormat)]);
      cute::warpgroup_fence_operand(fragment);
    }
  }

  const GemmArgs& args_;
  int consumer_;
  Reader reader_;
  std::uint32_t codes_offset_ = 0;
};

template <DType kIn, Format kFormat, WeightLayout kLayout>
using Loop4Bit = SwapAbLoop<kLayout, KLoop4Bit<kIn, kFormat, kLayout>>;

}  // namespace tokenyard::sm90
