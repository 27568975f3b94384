// A team of 256 threads holds a block of 128 × 128 16-bit values in registers, and encodes it as FP8 along
// its rows, down its columns, or both. Each thread has 8 rows of one vec8, and half a warp has whole rows.
#pragma once

#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "formats/scaling.h"

namespace tokenyard::gpu {

inline constexpr int kBlockSide = 128;

// A thread's codes: those of each of its 8 rows, or of each of its 8 columns.
using BlockCodes = uint2[8];

// A kernel's block has one or more teams, and a Team::Storage of shared memory for each.
class Team {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kWarp;

  struct Columns {
    uint4 amaxes[kWarps][16];  // Each warp's, for each column.
    float inverses[kBlockSide];
  };

  struct Storage {
    uint2 codes[kBlockSide][16];
    Columns columns;
  };

  Team() = default;

  // For any 256 neighbouring threads, in a block that has others too.
  __device__ explicit Team(int index) : index_(index) {}

  __device__ int index() const { return index_; }
  __device__ static int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  __device__ static int first_row() { return thread() / 16 * 8; }
  __device__ static int first_column() { return thread() % 16 * 8; }

  __device__ Storage& storage() const { return reinterpret_cast<Storage*>(shared_memory())[index_]; }
  __device__ void sync() const { sync_threads(1 + index_, kThreads); }

  // From the codes of each thread's columns to those of its rows in the transposed block. The team must sync
  // between two calls.
  __device__ __forceinline__ void transpose(BlockCodes& codes) const {
    const int place = thread() / 16 ^ thread() % 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) storage().codes[first_column() + i][place] = codes[i];
    sync();
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = storage().codes[first_row() + i][place];
  }

 private:
  int index_ = warp_index() / kWarps;
};

template <DType kType>
struct Block {
  uint4 rows[8];

  // row_of(i) gives this thread's part of its row i. What lies past the block's `height` and `width` is
  // zeros.
  template <class RowOf>
  __device__ __forceinline__ void load(int height, int width, bool aligned, RowOf row_of) {
    const int own_rows = height - Team::first_row();
    const int own_columns = width - Team::first_column();
    if (aligned && width % 8 == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        rows[i] = i < own_rows && own_columns > 0 ? *reinterpret_cast<const uint4*>(row_of(i).data) : uint4{};
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i] = i < own_rows ? gather_vec8(row_of(i), own_columns) : uint4{};
  }

  // So that the compiler keeps nothing in registers that it has worked out from the values so far.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (uint4& row : rows) asm volatile("" : "+r"(row.x), "+r"(row.y), "+r"(row.z), "+r"(row.w));
  }

  // The largest magnitudes of this thread's part of each column, in pairs. A NaN counts as largest.
  __device__ __forceinline__ uint4 column_amaxes() const {
    uint4 amaxes{};
#pragma unroll
    for (const uint4& row : rows) {
      amaxes = {__vmaxu2(amaxes.x, row.x & kMagnitudes), __vmaxu2(amaxes.y, row.y & kMagnitudes),
                __vmaxu2(amaxes.z, row.z & kMagnitudes), __vmaxu2(amaxes.w, row.w & kMagnitudes)};
    }
    return amaxes;
  }

  // For a divisor that comes from the amax, so that no quotient overflows. It has the bits of divide().
  __device__ __forceinline__ uint2 encode_row(int row, float divisor, float reciprocal) const {
    Vec8 values;
    unpack_vec8<kType>(rows[row], values);
#pragma unroll
    for (float& value : values) {
      const float guess = value * reciprocal;
      value = fmaf(-fmaf(guess, divisor, -value), reciprocal, guess);
    }
    return encode_e4m3(values);
  }

  // With a scale for each row, as kFp8 has. Returns that of this thread's row number lane % 8.
  __device__ __forceinline__ BlockScale encode_rows(BlockCodes& codes) const {
    const int lane = lane_index();
    std::uint32_t pairs[4];  // Of rows.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t even = halves_amax(rows[2 * i]), odd = halves_amax(rows[2 * i + 1]);
      pairs[i] = __vmaxu2(__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632));
    }
    // Each step halves the rows that a lane still follows.
    const auto keep = [&](std::uint32_t low, std::uint32_t high, int bit) {
      const bool upper = (lane & bit) != 0;
      return __vmaxu2(upper ? high : low, __shfl_xor_sync(kAllLanes, upper ? low : high, bit));
    };
    const std::uint32_t first = keep(pairs[0], pairs[2], 4), second = keep(pairs[1], pairs[3], 4);
    std::uint32_t pair = keep(first, second, 2);
    pair = __vmaxu2(pair, __shfl_xor_sync(kAllLanes, pair, 1));
    pair = __vmaxu2(pair, __shfl_xor_sync(kAllLanes, pair, 8));
    const BlockScale scale = block_scale(Format::kFp8, wide_bits(pair >> lane % 2 * 16), false, 1.0F);
    const float reciprocal = __frcp_rn(scale.divisor);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      codes[i] = encode_row(i, __shfl_sync(kAllLanes, scale.divisor, i, 16),
                            __shfl_sync(kAllLanes, reciprocal, i, 16));
    return scale;
  }

  // Encoding down the columns has three steps, and the team syncs between them.
  __device__ __forceinline__ void post_amaxes(Team::Columns& shared) const {
    const auto of_warp = [](std::uint32_t pair) {
      return __vmaxu2(pair, __shfl_xor_sync(kAllLanes, pair, 16));
    };
    const uint4 own = column_amaxes();
    const uint4 amaxes{of_warp(own.x), of_warp(own.y), of_warp(own.z), of_warp(own.w)};
    if (lane_index() < 16) shared.amaxes[Team::thread() / kWarp][Team::thread() % 16] = amaxes;
  }

  // One thread calls it for each column. The scale is a power of two.
  __device__ __forceinline__ static float find_scale(Team::Columns& shared, int column) {
    std::uint32_t amax = 0;
#pragma unroll
    for (const auto& warps : shared.amaxes)
      amax = max(amax, std::uint32_t{reinterpret_cast<const std::uint16_t*>(warps)[column]});
    const float scale = block_scale(Format::kFp8, wide_bits(amax), true, 1.0F).divisor;
    shared.inverses[column] = __frcp_rn(scale);
    return scale;
  }

  // The codes are those of this thread's columns.
  __device__ __forceinline__ void encode_columns(const Team::Columns& shared, BlockCodes& codes) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto inverses = reinterpret_cast<const float2*>(shared.inverses + Team::first_column())[pair];
      Vec8 even, odd;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4& row = rows[i];
        const float2 both = unpack<kType>(pair == 0 ? row.x : pair == 1 ? row.y : pair == 2 ? row.z : row.w);
        even[i] = both.x * inverses.x;
        odd[i] = both.y * inverses.y;
      }
      codes[2 * pair] = encode_e4m3(even);
      codes[2 * pair + 1] = encode_e4m3(odd);
    }
  }

  // The larger magnitude of each half of a vec8's four pairs.
  __device__ static std::uint32_t halves_amax(uint4 vec8) {
    return __vmaxu2(__vmaxu2(vec8.x & kMagnitudes, vec8.y & kMagnitudes),
                    __vmaxu2(vec8.z & kMagnitudes, vec8.w & kMagnitudes));
  }

  // From the 16-bit magnitude in the low half to what magnitude_bits gives.
  __device__ static std::uint32_t wide_bits(std::uint32_t pair) {
    return magnitude_bits(unpack<kType>(pair).x);
  }

  static constexpr std::uint32_t kMagnitudes = 0x7fff7fffU;
};

// To this thread's rows of a block of `height` and `width`, whose top left is that of `to`. Rows have room
// for whole vec8s.
__device__ __forceinline__ void store_codes(const BlockCodes& codes, std::byte* to, std::int64_t row_step,
                                            int height, int width) {
  if (Team::first_column() >= width) return;
  to += Team::first_row() * row_step + Team::first_column();
#pragma unroll
  for (int i = 0; i < 8; ++i, to += row_step) {
    if (Team::first_row() + i < height) *reinterpret_cast<uint2*>(to) = codes[i];
  }
}

}  // namespace tokenyard::gpu
