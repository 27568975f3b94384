// The Epilogue for transposed gated weights, where no thread holds both gate and up of one column. They meet
// in shared memory, rounded to the output's 16 bits.
#pragma once

#include "formats/cuda/vec8.cuh"
#include "gemm/common/activate.h"
#include "gemm/sm90/epilogue/row_values.cuh"
#include "gemm/sm90/epilogue/swap_ab_sink.cuh"

namespace tokenyard::sm90 {

template <class Loop, class Sink>
class TransposedGateEpilogue {
  static constexpr DType kOut = Sink::kOut;
  static constexpr DType kType = gpu::narrower_type(Loop::kIn, kOut);
  static constexpr int kVectors = Loop::kTile.columns(true) / 8;

 public:
  __device__ TransposedGateEpilogue(const GemmArgs& args, int /*consumer*/)
      : all_(args), args_(args.epilogue) {}

  __device__ __forceinline__ void begin(const Tile& tile) { weights_.before_loop(args_, tile); }

  __device__ __forceinline__ void finish(const typename Loop::Acc& acc, const Tile& tile, Sink& sink) {
    const int column = (tile.column * kVectors + Sink::thread() % kVectors) * 8;
    weights_.after_loop(args_, tile);
    gpu::Vec8 bias[2] = {};
    if (args_.bias[0]) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        bias[i / 8][i % 8] = args_.bias[i / 8].real(tile.group, min(column + i % 8, args_.n - 1));
    }
    sink.template for_each_vec8<kVectors>(acc, tile, [&](int row, bool in_tile, int vec8, auto read) {
      const float weight =
          args_.weighs_results() ? args_.early_part<kType>(weights_.of_row(row - tile.first_row)) : 1.0F;
      if (!in_tile || column >= args_.n) return;
      gpu::Vec8 gate, up;
      if (all_.interleaved_columns) {
        const uint4 low = read(2 * vec8);
        const uint4 high = read(2 * vec8 + 1);
        gpu::unpack_vec8<kOut>(halves(low, high, 0x5410), gate);
        gpu::unpack_vec8<kOut>(halves(low, high, 0x7632), up);
      } else {
        gpu::unpack_vec8<kOut>(read(vec8), gate);
        gpu::unpack_vec8<kOut>(read(kVectors + vec8), up);
      }
      with_activation<true>(args_.activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < 8; ++i) gate[i] = weight * activate(gate[i] + bias[0][i], up[i] + bias[1][i]);
      });
      *reinterpret_cast<uint4*>(sink.row(row).from(column).data) = gpu::pack_vec8<kOut>(gate);
    });
  }

 private:
  // Every other element of 16: `bytes` picks the even ones or the odd ones.
  __device__ static uint4 halves(uint4 low, uint4 high, unsigned bytes) {
    return {__byte_perm(low.x, low.y, bytes), __byte_perm(low.z, low.w, bytes),
            __byte_perm(high.x, high.y, bytes), __byte_perm(high.z, high.w, bytes)};
  }

  const GemmArgs& all_;
  const gpu::EpilogueArgs& args_;

  RowWeights<kType, Loop> weights_;
};

}  // namespace tokenyard::sm90
