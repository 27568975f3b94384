// The portable GEMM's row source and row sink, for rows that lie in one matrix in the order of their groups.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm80/concepts.cuh"

namespace tokenyard::sm80 {

struct ContiguousRows {
  __device__ __forceinline__ static void load(const GemmArgs& args, const Tile& tile, std::uint32_t to, int k,
                                              int bytes) {
    const std::byte* rows = args.rows.row(tile.first_row + own_line()).data + k * 2;
#pragma unroll
    for (int i = 0; i < kTileRows; i += kLinesAtOnce) {
      if (own_line() + i < tile.rows) gpu::copy_async<16>(to + i * 128, rows + i * args.rows.row_step, bytes);
    }
  }
};

template <DType kOut>
class ContiguousSink {
 public:
  using Values = gpu::Vec8;
  struct Place {
    int row;
    int column;
  };

  __device__ explicit ContiguousSink(const GemmArgs& args) : out_(args.epilogue.out) {}

  __device__ __forceinline__ void store(const Values& values, const Place& place) const {
    *reinterpret_cast<uint4*>(out_.row(place.row).data + place.column * 2) = gpu::pack_vec8<kOut>(values);
  }

 private:
  const Matrix& out_;
};

}  // namespace tokenyard::sm80
