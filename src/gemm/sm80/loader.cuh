// All threads together fill a stage: 64 of k, of a tile's rows and then of its weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "formats/cuda/decoding.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm80/concepts.cuh"

namespace tokenyard::sm80 {

// Calls body(format) with a constant, so that the loop in it has no branches on a quantised `format`.
template <int kFormat = 1, class Body>
__device__ __forceinline__ void with_format(Format format, Body body) {
  constexpr auto kOwn = static_cast<Format>(kFormat);
  if constexpr (kOwn == kLastFormat) {
    body(std::integral_constant<Format, kOwn>{});
  } else if constexpr (!is_weight_format(kOwn)) {
    with_format<kFormat + 1>(format, body);
  } else {
    format == kOwn ? body(std::integral_constant<Format, kOwn>{}) : with_format<kFormat + 1>(format, body);
  }
}

// With WeightLoad::kAlongN a stage has, for each warp's 64 weight rows, a line for each k.
template <RowSource Source, DType kType, WeightLoad kLoad>
class Loader {
 public:
  __device__ Loader(const GemmArgs& args, const Tile& tile) : args_(args), tile_(tile) {}

  // Starts the loads.
  __device__ void begin(int step, int stage) {
    const std::uint32_t to = gpu::shared_address(gpu::shared_memory()) + stage * kStageBytes +
                             gpu::swizzled(own_line(), own_chunk());
    const int k = step * kTileK + own_chunk() * 8;
    const int valid = valid_bytes(k, args_.k);
    Source::load(args_, tile_, to, k, valid);
    if constexpr (kLoad == WeightLoad::kRegisters) fetch_weights(k);
#pragma unroll
    for (int i = 0; i < kTileWeights; i += kLinesAtOnce) {
      if constexpr (kLoad == WeightLoad::kAlongN) {
        const int row = i / 64 * 64 + own_chunk() * 8;
        const int column = args_.column_of(tile_, row);
        const int own_k = step * kTileK + i % 64 + own_line();
        const Row from = args_.weights[GemmArgs::part_of(row)].line(kData, tile_.group, column).from(own_k);
        gpu::copy_async<16>(to + kRowsBytes + i * 128, from.data,
                            own_k < args_.k ? valid_bytes(column, args_.epilogue.n) : 0);
      } else if constexpr (kLoad == WeightLoad::kAlongK) {
        gpu::copy_async<16>(to + kRowsBytes + i * 128, weight_row(i).data.data + k * 2, valid);
      }
    }
  }

  // Writes what `begin` has loaded into registers.
  __device__ void end(int step, int stage) const {
    if constexpr (kLoad == WeightLoad::kRegisters) {
      std::byte* to =
          gpu::shared_memory() + stage * kStageBytes + kRowsBytes + gpu::swizzled(own_line(), own_chunk());
      if (!args_.loads_vec8) {
#pragma unroll 1
        for (int i = 0; i < kTileWeights; i += kLinesAtOnce) {
          *reinterpret_cast<uint4*>(to + i * 128) =
              gpu::gather_values<kType>(weight_row(i), 1.0F, step * kTileK + own_chunk() * 8, args_.k);
        }
        return;
      }
      with_format(args_.weights[0].format, [&](auto format) {
#pragma unroll
        for (int i = 0; i < kTileWeights; i += kLinesAtOnce) {
          gpu::Vec8 values;
          gpu::decode_vec8(format.value, args_.weights[0].scale_dtype(), coded_[i / kLinesAtOnce], 1.0F,
                           values);
          *reinterpret_cast<uint4*>(to + i * 128) = gpu::pack_vec8<kType>(values);
        }
      });
    }
  }

 private:
  __device__ static int valid_bytes(int first, int end) { return min(max(end - first, 0), 8) * 2; }

  __device__ __forceinline__ void fetch_weights(int k) {
#pragma unroll
    for (gpu::CodedVec8& coded : coded_) coded = {};
    if (!args_.loads_vec8 || k >= args_.k) return;
    with_format(args_.weights[0].format, [&](auto format) {
#pragma unroll
      for (int i = 0; i < kTileWeights; i += kLinesAtOnce) {
        ValueRow row = weight_row(i);
        row.format = format.value;
        coded_[i / kLinesAtOnce] = gpu::fetch_vec8(row, k);
      }
    });
  }

  // Rows past the last repeat it. Their results are not stored.
  __device__ ValueRow weight_row(int first) const {
    const int column = args_.column_of(tile_, first) + own_line();
    return args_.weights[GemmArgs::part_of(first)].row(tile_.group, min(column, args_.epilogue.n - 1));
  }

  const GemmArgs& args_;
  Tile tile_;
  gpu::CodedVec8 coded_[kTileWeights / kLinesAtOnce];
};

}  // namespace tokenyard::sm80
