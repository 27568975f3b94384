// Quantises many rows to kFp8Row at the speed of memory. A row's scale needs all of the row, so a warp holds
// it in registers, and reads it once. The wider the rows, the fewer warps share a block's registers.
#pragma once

#include <cstdint>

#include "formats/cuda/row_quantizer.cuh"

namespace tokenyard::gpu {

// The values that a block of any number of warps holds.
inline constexpr int kHeldValues = 65536;

// For a block of kWarps warps.
template <int kWarps>
__device__ void quantize_held_row(const QuantizeJob& job, std::int64_t row) {
  constexpr int kChunk = kHeldValues / kWarps;
  RowQuantizer(job, 0).quantize_fp8_row<kChunk / RowQuantizer::kStride>(row, 0, (job.width - 1) / kChunk);
}

// One kernel that calls quantize_held_row, compiled for each number of warps.
template <class Args>
struct HeldRowKernels {
  Kernel<Args> with_32_warps, with_16_warps, with_8_warps;

  static bool take(const QuantizeJob& job) { return job.format == Format::kFp8Row && has_vec8_source(job); }

  void launch(const Queue& queue, const Args& args) const {
    if (args.job.width <= kHeldValues / 32) return with_32_warps.launch(queue, {queue.sms, 32 * kWarp}, args);
    if (args.job.width <= kHeldValues / 16) return with_16_warps.launch(queue, {queue.sms, 16 * kWarp}, args);
    with_8_warps.launch(queue, {queue.sms, 8 * kWarp}, args);
  }
};

}  // namespace tokenyard::gpu
