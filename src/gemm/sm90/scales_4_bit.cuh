// Brings the scales of 4-bit weights to the threads that unpack them.
//
// Every few stages, each weight row's next 16 bytes of scales are loaded: a window. Windows outlive their
// stage, so they have a ring of their own, long enough that the stages' barriers guard it too. Checkpoints'
// rows of scales may start on any byte, and then the five words that cover a window are loaded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/cuda/async_copy.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// One warp's position in the ring.
template <Format kFormat, WeightLayout kLayout>
class Windows {
 protected:
  static constexpr int kScalesPerStage = k4Bit.depth / block_width(kFormat);
  static constexpr int kStages = kScaleWindow / kScalesPerStage;

  // The scales of one of a tile's weight rows. Rows past the last repeat it.
  __device__ static const std::byte* scales_of(const GemmArgs& args, const Tile& tile, int row) {
    constexpr bool kGated = kLayout == WeightLayout::kGated;
    const int column = tile.column * k4Bit.columns(kGated) + (kGated ? row / 16 * 8 + row % 8 : row);
    return args.views[kGated ? row / 8 % 2 : 0]
        .line(kScales, tile.group, min(column, args.epilogue.n - 1))
        .data;
  }

  __device__ static int past_word(const std::byte* address) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % 4);
  }
  __device__ static int row_bytes(const GemmArgs& args) { return args.scale_bytes / k4Bit.weights; }

  // Moves to the next window if `step` starts one, and says whether it did.
  __device__ bool advance(const GemmArgs& args, int step) {
    if (static_cast<unsigned>(step) % kStages != 0) return false;
    slot_ = slot_ + 1 == args.scale_slots ? 0 : slot_ + 1;
    return true;
  }

  __device__ std::uint32_t window(const Pipeline& pipeline) const { return pipeline.scales(slot_); }

 private:
  int slot_ = 0;
};

// What lies past a row's last scale becomes zeros.
template <Format kFormat, WeightLayout kLayout>
class WindowLoader : Windows<kFormat, kLayout> {
 public:
  __device__ void begin(const GemmArgs& /*args*/, const Tile& tile) { tile_ = tile; }

  // Returns whether it started any copy.
  __device__ bool load(const GemmArgs& args, const Pipeline& pipeline, int step) {
    if (!this->advance(args, step)) return false;
    const int first = step * this->kScalesPerStage;
    const int left = min(args.scale_count - first, kScaleWindow);
#pragma unroll 2
    for (int row = gpu::lane_index(); row < k4Bit.weights; row += gpu::kWarp) {
      const std::byte* from = this->scales_of(args, tile_, row) + first;
      const std::uint32_t to = this->window(pipeline) + row * this->row_bytes(args);
      if (this->row_bytes(args) == kScaleWindow) {
        gpu::copy_async<kScaleWindow>(to, from, left);
        continue;
      }
      const int early = this->past_word(from);
#pragma unroll
      for (int byte = 0; byte <= kScaleWindow; byte += 4)
        gpu::copy_async<4>(to + byte, from - early + byte, min(max(early + left - byte, 0), 4));
    }
    return true;
  }

 private:
  Tile tile_{};
};

// For weight rows `row` and `row` + 8. Each of the four threads that share them has 32 of a stage's k.
template <Format kFormat, WeightLayout kLayout>
class WindowReader : Windows<kFormat, kLayout> {
 public:
  static constexpr int kOwn = 32 / block_width(kFormat);

  __device__ void begin(const GemmArgs& args, const Tile& tile, int row) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int early = this->row_bytes(args) == kScaleWindow
                            ? 0
                            : this->past_word(this->scales_of(args, tile, row + 8 * h));
      offsets_[h] = gpu::held((row + 8 * h) * this->row_bytes(args) + early + gpu::lane_index() % 4 * kOwn);
    }
  }

  __device__ void enter(const GemmArgs& args, int step) { this->advance(args, step); }

  __device__ std::uint32_t read(const Pipeline& pipeline, int step, int h, int index) const {
    const std::uint32_t in_window = static_cast<unsigned>(step) % this->kStages * this->kScalesPerStage;
    return gpu::in_shared<std::uint8_t>(this->window(pipeline) + in_window + offsets_[h] + index);
  }

 private:
  std::uint32_t offsets_[2] = {};
};

}  // namespace tokenyard::sm90
