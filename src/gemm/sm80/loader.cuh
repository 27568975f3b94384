// All threads together fill a stage: 64 of k, of a tile's rows and then of its weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/cuda/decoding.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm80/args.h"

namespace tokenyard::sm80 {

// With Source::kColumns a stage has, for each warp's 64 weight rows, a line for each k.
template <DType kType, Source kSource>
class Loader {
 public:
  __device__ Loader(const GemmArgs& args, const Tile& tile) : args_(args), tile_(tile) {}

  // Starts the loads.
  __device__ void begin(int step, int stage) {
    const std::uint32_t to =
        gpu::shared_address(gpu::shared_memory()) + stage * kStageBytes + gpu::swizzled(line(), chunk());
    const int k = step * kTileK + chunk() * 8;
    const int valid = valid_bytes(k, args_.k);
    const std::byte* rows = args_.rows.row(tile_.first_row + line()).data + k * 2;
#pragma unroll
    for (int i = 0; i < kTileRows; i += kLines) {
      if (line() + i < tile_.rows) gpu::copy_async<16>(to + i * 128, rows + i * args_.rows.row_step, valid);
    }
#pragma unroll
    for (int i = 0; i < kTileWeights; i += kLines) {
      if constexpr (kSource == Source::kColumns) {
        const int row = i / 64 * 64 + chunk() * 8;
        const int column = args_.column_of(tile_, row);
        const int depth = step * kTileK + i % 64 + line();
        const Row from = args_.weights[GemmArgs::part_of(row)].line(kData, tile_.group, column).from(depth);
        gpu::copy_async<16>(to + kRowsBytes + i * 128, from.data,
                            depth < args_.k ? valid_bytes(column, args_.epilogue.n) : 0);
      } else if constexpr (kSource == Source::kLines) {
        gpu::copy_async<16>(to + kRowsBytes + i * 128, weight_row(i).data.data + k * 2, valid);
      } else {
        coded_[i / kLines] = args_.vec8s && valid > 0 ? gpu::fetch_vec8(weight_row(i), k) : gpu::CodedVec8{};
      }
    }
  }

  // Writes what `begin` has loaded into registers.
  __device__ void end(int step, int stage) const {
    if constexpr (kSource == Source::kRegisters) {
      std::byte* to =
          gpu::shared_memory() + stage * kStageBytes + kRowsBytes + gpu::swizzled(line(), chunk());
      if (!args_.vec8s) {
#pragma unroll 1
        for (int i = 0; i < kTileWeights; i += kLines) {
          *reinterpret_cast<uint4*>(to + i * 128) =
              gpu::gather_values<kType>(weight_row(i), 1.0F, step * kTileK + chunk() * 8, args_.k);
        }
        return;
      }
#pragma unroll
      for (int i = 0; i < kTileWeights; i += kLines) {
        gpu::Vec8 values;
        gpu::decode_vec8(args_.weights[0].format, coded_[i / kLines], 1.0F, values);
        *reinterpret_cast<uint4*>(to + i * 128) = gpu::pack_vec8<kType>(values);
      }
    }
  }

 private:
  static constexpr int kLines = kThreads / 8;  // At a time, 16 bytes a thread.

  __device__ static int line() { return static_cast<int>(threadIdx.x) / 8; }
  __device__ static int chunk() { return static_cast<int>(threadIdx.x) % 8; }
  __device__ static int valid_bytes(int first, int end) { return min(max(end - first, 0), 8) * 2; }

  // Rows past the last repeat it. Their results are not stored.
  __device__ ValueRow weight_row(int first) const {
    const int column = args_.column_of(tile_, first) + line();
    return args_.weights[GemmArgs::part_of(first)].row(tile_.group, min(column, args_.epilogue.n - 1));
  }

  const GemmArgs& args_;
  Tile tile_;
  gpu::CodedVec8 coded_[kTileWeights / kLines];
};

}  // namespace tokenyard::sm80
