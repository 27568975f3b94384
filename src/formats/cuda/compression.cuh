// One lane's vec8 of a compressed piece. A whole warp calls these, with each lane's `column` 8 after the
// last's.
#pragma once

#include "formats/compression.h"
#include "formats/cuda/vec8.cuh"
#include "formats/scaling.h"

namespace tokenyard::gpu {

// Values past the piece's `count` are ignored.
template <Format kFormat>
__device__ void compress_vec8(Vec8& values, std::byte* piece, int column, int count) {
  constexpr int kBlockLanes = kBlockValues / 8;
  const PieceLayout layout(kFormat, count);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = column + i < count ? values[i] : 0.0F;
  const std::uint32_t amax = max_across(amax_of(values), kBlockLanes);
  const bool leads = column % kBlockValues == 0 && column < count;
  uint2 bytes{};
  if constexpr (kFormat == Format::kFp8) {
    const float scale = block_scale(kFormat, amax, false, 1.0F).divisor;
    if (leads) reinterpret_cast<float*>(piece)[column / kBlockValues] = scale;
    divide(values, scale);
    bytes = encode_e4m3(values);
  } else {
    std::uint32_t amin = ~0U;
#pragma unroll
    for (const float value : values) amin = min(amin, amin_key(value));
    const LogRange range = LogRange::of(~max_across(~amin, kBlockLanes) + 1, amax);
    if (leads) reinterpret_cast<LogRange*>(piece)[column / kBlockValues] = range;
    const float per_step = range.per_step();
    std::uint32_t pairs = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t code = range.encode(values[i], per_step);
      (i < 4 ? bytes.x : bytes.y) |= code % 256 << (i % 4 * 8);
      pairs |= code / 256 << (i * 2);
    }
    if (column < count)
      *reinterpret_cast<std::uint16_t*>(piece + layout.pairs_at + column / 4) =
          static_cast<std::uint16_t>(pairs);
  }
  if (column < count) *reinterpret_cast<uint2*>(piece + layout.bytes_at + column) = bytes;
}

template <Format kFormat>
__device__ void add_compressed_vec8(Vec8& sums, const std::byte* piece, int column, int count) {
  if (column >= count) return;
  const PieceLayout layout(kFormat, count);
  const uint2 bytes = *reinterpret_cast<const uint2*>(piece + layout.bytes_at + column);
  if constexpr (kFormat == Format::kFp8) {
    const float scale = reinterpret_cast<const float*>(piece)[column / kBlockValues];
    Vec8 values;
    decode_e4m3(bytes, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(scale, values[i], sums[i]);
  } else {
    const LogRange range = reinterpret_cast<const LogRange*>(piece)[column / kBlockValues];
    const std::uint32_t pairs = *reinterpret_cast<const std::uint16_t*>(piece + layout.pairs_at + column / 4);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i] +=
          range.decode(((i < 4 ? bytes.x : bytes.y) >> (i % 4 * 8) & 255U) | (pairs >> (i * 2) & 3U) << 8);
  }
}

}  // namespace tokenyard::gpu
