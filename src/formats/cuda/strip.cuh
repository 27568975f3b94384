// A warp holds 128 rows by 32 columns of 16-bit values in registers, and encodes them as FP8, transposed or
// not. Four neighbouring lanes share 16 rows, and each has one vec8 of those.
#pragma once

#include <cstdint>

#include "formats/cuda/vec8.cuh"

namespace tokenyard::gpu {

inline constexpr int kStripRows = 128;
inline constexpr int kStripColumns = 32;

template <DType kType>
class Strip {
 public:
  static constexpr int kOwnRows = 16;

  __device__ static int first_row() { return lane_index() / 4 * kOwnRows; }
  __device__ static int first_column() { return lane_index() % 4 * 8; }

  // From the top left of `matrix`. What lies past its `rows` and `columns` is zeros.
  __device__ Strip(const Matrix& matrix, int rows, int columns) {
    if (matrix.aligned() && columns % 8 == 0) {
      const std::byte* from = matrix.row(first_row()).from(first_column()).data;
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row, from += matrix.row_step)
        own_[row] = first_row() + row < rows && first_column() < columns
                        ? *reinterpret_cast<const uint4*>(from)
                        : uint4{};
      return;
    }
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row)
      own_[row] = gather_vec8(matrix.row(first_row() + row).from(first_column()),
                              first_row() + row < rows ? columns - first_column() : 0);
  }

  // The value of largest magnitude in each of this lane's columns, over all the rows. A NaN counts as
  // largest.
  __device__ void column_amaxes(Vec8& amaxes) const {
    std::uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) pairs[i] = __vmaxu2(pairs[i], pair(row, i) & 0x7fff7fffU);
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2)
        pairs[i] = __vmaxu2(pairs[i], __shfl_xor_sync(kAllLanes, pairs[i], distance));
    }
    unpack_vec8<kType>({pairs[0], pairs[1], pairs[2], pairs[3]}, amaxes);
  }

  // The codes of one of this lane's rows, or of its part of one of its columns.
  __device__ __forceinline__ uint2 encode_row(int row, float divisor) const {
    Vec8 values;
    unpack_vec8<kType>(own_[row], values);
    divide(values, divisor);
    return encode_e4m3(values);
  }

  __device__ __forceinline__ uint4 encode_column(int column, float divisor) const {
    uint2 codes[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec8 values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 both = unpack<kType>(pair(8 * half + i, column / 2));
        values[i] = column % 2 == 0 ? both.x : both.y;
      }
      divide(values, divisor);
      codes[half] = encode_e4m3(values);
    }
    return {codes[0].x, codes[0].y, codes[1].x, codes[1].y};
  }

 private:
  __device__ __forceinline__ std::uint32_t pair(int row, int index) const {
    const uint4& vec8 = own_[row];
    return index == 0 ? vec8.x : index == 1 ? vec8.y : index == 2 ? vec8.z : vec8.w;
  }

  uint4 own_[kOwnRows];
};

}  // namespace tokenyard::gpu
