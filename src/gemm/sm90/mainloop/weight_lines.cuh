// Where a consumer's thread finds its packed weights in a stage. wgmma gives it weight rows `row()` and
// `row()` + 8, which it shares with the three other threads of its quad.
#pragma once

#include <cstdint>

#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

// Each weight row is a line of kBytes, under TMA's swizzle for that width.
template <int kBytes>
class WeightLines {
 public:
  // `skip` is added to every address.
  __device__ WeightLines(int consumer, int skip)
      : consumer_(consumer),
        offset_(gpu::held(row() * kBytes + row() * kBytes / kLineBytes % (kBytes / 16) * 16 + skip)) {}

  __device__ int row() const {
    return consumer_ * kWgmmaM + static_cast<int>(threadIdx.x) % kWarpgroup / gpu::kWarp * 16 +
           gpu::lane_index() / 4;
  }

  // Of the index-th 16 bytes of weight row `row()` + 8h.
  __device__ std::uint32_t address(const Pipeline& pipeline, int h, int index) const {
    return pipeline.operands() + (offset_ ^ index * 16) + 8 * h * kBytes;
  }

 private:
  int consumer_;
  std::uint32_t offset_;
};

}  // namespace tokenyard::sm90
