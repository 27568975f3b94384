// Brings the scales of 4-bit weights to the threads that unpack them.
//
// Every few stages, each weight row's next 16 bytes of scales are loaded: a chunk. Chunks outlive their
// stage, so they have a ring of their own, long enough that the stages' barriers guard it too. In a
// checkpoint, a row of scales may start on any byte, and then the five words that cover a chunk are loaded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// One warp's position in the ring.
template <Format kFormat, WeightLayout kLayout>
class ScaleChunks {
 protected:
  static constexpr int kScalesPerStage = k4Bit.k / block_width(kFormat);
  static constexpr int kStages = kScaleChunkBytes / kScalesPerStage;

  // The scales of a tile's weight row, and of those a multiple of 16 further on. Rows past the last repeat
  // it.
  class ScaleRows {
   public:
    ScaleRows() = default;
    __device__ ScaleRows(const GemmArgs& args, const Tile& tile, int row) {
      const WeightView& view = args.views[kGated ? row / 8 % 2 : 0];
      group_ = view.line(kScales, tile.group, 0).data;
      step_ = view.planes.of[kScales].row_step;
      column_ = tile.column * k4Bit.columns(kGated) + (kGated ? row / 16 * 8 + row % 8 : row);
    }

    __device__ const std::byte* at(const GemmArgs& args, int further) const {
      return group_ +
             static_cast<unsigned>(min(column_ + further / (kGated ? 2 : 1), args.epilogue.n - 1)) * step_;
    }

   private:
    static constexpr bool kGated = kLayout == WeightLayout::kGated;
    const std::byte* group_ = nullptr;
    std::int64_t step_ = 0;
    int column_ = 0;
  };

  __device__ static int past_word(const std::byte* address) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % 4);
  }
  __device__ static int row_bytes(const GemmArgs& args) { return args.scale_bytes / k4Bit.weights; }

  // Moves to the next chunk if `step` starts one, and says whether it did.
  __device__ bool advance(const GemmArgs& args, int step) {
    if (static_cast<unsigned>(step) % kStages != 0) return false;
    slot_ = slot_ + 1 == args.scale_slots ? 0 : slot_ + 1;
    return true;
  }

  __device__ std::uint32_t chunk(const Pipeline& pipeline) const { return pipeline.scales(slot_); }

 private:
  int slot_ = 0;
};

// What lies past a row's last scale becomes zeros.
template <Format kFormat, WeightLayout kLayout>
class ScaleChunkLoader : ScaleChunks<kFormat, kLayout> {
 public:
  __device__ void begin(const GemmArgs& args, const Tile& tile) { rows_ = {args, tile, gpu::lane_index()}; }

  // Returns whether it started any copy.
  __device__ bool load(const GemmArgs& args, const Pipeline& pipeline, int step) {
    if (!this->advance(args, step)) return false;
    const int first = step * this->kScalesPerStage;
    const int left = min(args.scale_count - first, kScaleChunkBytes);
    const std::uint32_t own = this->chunk(pipeline) + gpu::lane_index() * this->row_bytes(args);
    if (this->row_bytes(args) == kScaleChunkBytes) {
#pragma unroll
      for (int row = 0; row < k4Bit.weights; row += gpu::kWarp)
        gpu::copy_async<kScaleChunkBytes>(own + row * kScaleChunkBytes, rows_.at(args, row) + first, left);
      return true;
    }
#pragma unroll 2
    for (int row = 0; row < k4Bit.weights; row += gpu::kWarp) {
      const std::byte* from = rows_.at(args, row) + first;
      const int early = this->past_word(from);
#pragma unroll
      for (int byte = 0; byte <= kScaleChunkBytes; byte += 4) {
        gpu::copy_async<4>(own + row * this->row_bytes(args) + byte, from - early + byte,
                           min(max(early + left - byte, 0), 4));
      }
    }
    return true;
  }

 private:
  typename ScaleChunkLoader::ScaleRows rows_;
};

// For weight rows `row` and `row` + 8. Each of the four threads that share them has 32 of a stage's k.
template <Format kFormat, WeightLayout kLayout>
class ScaleChunkReader : ScaleChunks<kFormat, kLayout> {
 public:
  static constexpr int kOwn = 32 / block_width(kFormat);

  __device__ void begin(const GemmArgs& args, const Tile& tile, int row) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int early =
          this->row_bytes(args) == kScaleChunkBytes
              ? 0
              : this->past_word(typename ScaleChunkReader::ScaleRows(args, tile, row + 8 * h).at(args, 0));
      offsets_[h] = gpu::held((row + 8 * h) * this->row_bytes(args) + early + gpu::lane_index() % 4 * kOwn);
    }
  }

  __device__ void enter(const GemmArgs& args, int step) { this->advance(args, step); }

  __device__ std::uint32_t read(const Pipeline& pipeline, int step, int h, int index) const {
    const std::uint32_t in_chunk = static_cast<unsigned>(step) % this->kStages * this->kScalesPerStage;
    return gpu::in_shared<std::uint8_t>(this->chunk(pipeline) + in_chunk + offsets_[h] + index);
  }

 private:
  std::uint32_t offsets_[2] = {};
};

}  // namespace tokenyard::sm90
