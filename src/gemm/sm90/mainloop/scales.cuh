// Brings the scales of quantised weights to the threads that unpack them, in the chunks of scale_chunks.h.
//
// Chunks outlive their stage, so they have a ring of their own, long enough that the stages' barriers guard
// it too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/cuda/bits.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// The scales or the zero points of a tile's weight row, and of those a multiple of 16 further on. Rows past
// the last repeat it.
template <int kWeights, WeightLayout kLayout>
class ScaleRows {
  static constexpr bool kGated = kLayout == WeightLayout::kGated;

 public:
  ScaleRows() = default;
  __device__ ScaleRows(const GemmArgs& args, const Tile& tile, int row, bool zero_points) {
    const WeightView& view = args.views[kGated ? row / 8 % 2 : 0];
    group_ = (zero_points ? view.zero_points_line(tile.group, 0) : view.line(kScales, tile.group, 0)).data;
    step_ = (zero_points ? view.zero_points : view.planes.of[kScales]).row_step;
    column_ = kGated ? tile.column * (kWeights / 2) + row / 16 * 8 + row % 8 : tile.column * kWeights + row;
  }

  __device__ const std::byte* at(const GemmArgs& args, int further) const {
    return group_ +
           static_cast<unsigned>(min(column_ + further / (kGated ? 2 : 1), args.epilogue.n - 1)) * step_;
  }

 private:
  const std::byte* group_ = nullptr;
  std::int64_t step_ = 0;
  int column_ = 0;
};

template <int kBytes>
__device__ int past_aligned(const std::byte* address) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % kBytes);
}

// One warp's position in the ring.
class ChunkRing {
 public:
  // Moves to the next slot if `step` starts a chunk, and says whether it did.
  __device__ bool advance(const GemmArgs& args, int step) {
    if ((step & (args.chunks.stages - 1)) != 0) return false;
    slot_ = slot_ + 1 == args.scale_slots ? 0 : slot_ + 1;
    return true;
  }

  __device__ std::uint32_t slot(const Pipeline& pipeline) const { return pipeline.scales(slot_); }

 private:
  int slot_ = 0;
};

// What lies past a row's last scale becomes zeros.
template <int kWeights, WeightLayout kLayout>
class ChunkLoader {
  using Rows = ScaleRows<kWeights, kLayout>;

 public:
  __device__ void begin(const GemmArgs& args, const Tile& tile) {
    scales_ = {args, tile, gpu::lane_index(), false};
    zero_points_ = {args, tile, gpu::lane_index(), true};
    chunk_ = 0;
  }

  // Returns whether it started any copy.
  __device__ bool load(const GemmArgs& args, const Pipeline& pipeline, int step) {
    const ScaleChunks& chunks = args.chunks;
    if (chunks.scale_size == 0 || !ring_.advance(args, step)) return false;
    const std::uint32_t slot = ring_.slot(pipeline);
    copy<kScaleChunkBytes>(args, scales_, chunks.count * chunks.scale_size, slot, chunks.row_bytes);
    if (chunks.zero_points != 0) {
      copy<kZeroPointChunkBytes>(args, zero_points_, chunks.count, slot + chunks.zero_points,
                                 2 * kZeroPointChunkBytes);
    }
    ++chunk_;
    return true;
  }

 private:
  // Each of `rows` has `bytes` in all.
  template <int kBytes>
  __device__ void copy(const GemmArgs& args, const Rows& rows, int bytes, std::uint32_t to, int pitch) const {
    const int first = chunk_ * kBytes;
    const int left = min(bytes - first, kBytes);
#pragma unroll 4
    for (int row = 0; row < kWeights; row += gpu::kWarp) {
      const std::byte* from = rows.at(args, row) + first;
      const int early = past_aligned<kBytes>(from);
      const std::uint32_t own = to + (row + gpu::lane_index()) * pitch;
      gpu::copy_async<kBytes>(own, from - early, min(early + left, kBytes));
      if (pitch > kBytes)
        gpu::copy_async<kBytes>(own + kBytes, from - early + kBytes, max(early + left - kBytes, 0));
    }
  }

  ChunkRing ring_;
  Rows scales_;
  Rows zero_points_;
  int chunk_ = 0;
};

// The scales of one span of one weight row, in shared memory.
struct SpanScales {
  std::uint32_t scales;  // These two are where the row's chunk starts.
  std::uint32_t zero_points;
  int first_span;  // Of the stage, in the chunk.
  int span;        // In the stage.

  // One of the span's kCount scales, if 2^shift spans share them.
  template <int kSize, int kCount = 1>
  __device__ std::uint32_t scale(int shift = 0, int index = 0) const {
    return gpu::load_widened<kSize>(scales + (first_span >> shift) * kCount * kSize,
                                    ((span >> shift) * kCount + index) * kSize);
  }

  __device__ std::uint32_t zero_point(int shift) const {
    return gpu::load_widened<1>(zero_points + (first_span >> shift), span >> shift);
  }
};

// For weight rows `row` and `row` + 8, in stages of kSpans.
template <int kWeights, WeightLayout kLayout, int kSpans>
class ChunkReader {
  using Rows = ScaleRows<kWeights, kLayout>;

 public:
  __device__ void begin(const GemmArgs& args, const Tile& tile, int row) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = row + 8 * h;
      scales_[h] = gpu::held(own * args.chunks.row_bytes +
                             past_aligned<kScaleChunkBytes>(Rows(args, tile, own, false).at(args, 0)));
      zero_points_[h] = args.chunks.zero_points + own * 2 * kZeroPointChunkBytes +
                        past_aligned<kZeroPointChunkBytes>(Rows(args, tile, own, true).at(args, 0));
    }
  }

  // Once for each of a tile's steps.
  __device__ void enter(const GemmArgs& args, int step) {
    ring_.advance(args, step);
    first_span_ = (step & (args.chunks.stages - 1)) * kSpans;
  }

  // Moves both to `step`, and waits for its stage. Returns false, without waiting, if the tile has ended.
  __device__ __forceinline__ bool next_stage(const GemmArgs& args, Pipeline& pipeline, int step) {
    pipeline.advance();
    if (step == args.k_steps) return false;
    enter(args, step);
    pipeline.await_full();
    return true;
  }

  __device__ SpanScales at(const Pipeline& pipeline, int h, int span) const {
    return {ring_.slot(pipeline) + scales_[h], ring_.slot(pipeline) + zero_points_[h], first_span_, span};
  }

 private:
  ChunkRing ring_;
  int first_span_ = 0;
  std::uint32_t scales_[2] = {};
  std::uint32_t zero_points_[2] = {};
};

}  // namespace tokenyard::sm90
