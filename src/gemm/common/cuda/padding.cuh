// Zeroes the rows of a result from each span's end to that of its block.
#pragma once

#include <cstdint>

#include "gemm/common/cuda/tile_queue.cuh"

namespace tokenyard::gpu {

struct PaddingList {
  const SpanList& of;
  int groups;

  __device__ int size() const { return of.size(); }
  __device__ static int group(int entry) { return entry; }
  __device__ RowSpan span(int entry) const { return of.padding(entry); }
};

// A whole warp takes the rows of padding numbered first, first + stride, and so on.
__device__ __forceinline__ void zero_padding_rows(const SpanList& list, const EpilogueArgs& epilogue,
                                                  int first, int stride) {
  const int vectors = epilogue.out.aligned() ? epilogue.n / 8 : 0;
  for_each_tile(PaddingList{list, list.groups}, Tiling{1, 1}, first, stride, [&](const TilePlace& place) {
    const Row row = epilogue.out.row(place.start + place.index);
#pragma unroll 4
    for (int i = lane_index(); i < vectors; i += kWarp) reinterpret_cast<uint4*>(row.data)[i] = {};
#pragma unroll 1
    for (int column = vectors * 8 + lane_index(); column < epilogue.n; column += kWarp)
      row.at<std::uint16_t>(column) = 0;
  });
}

}  // namespace tokenyard::gpu
