// What a weight gradient's spare warps do: see SlotSums. It gives the bits that dispatch_backward would.
#pragma once

#include "formats/cuda/vec8.cuh"
#include "gemm/common/wgrad.h"

namespace tokenyard::sm90::wgrad {

struct SlotSumsArgs {
  int tokens = 0;
  int top_k = 0;
  int row_bytes = 0;  // Of `rows` and of `out`, which are dense.
  const int* slot_rows = nullptr;
  const std::byte* rows = nullptr;
  const float* values = nullptr;
  std::byte* out = nullptr;
  float* slot_values = nullptr;

  SlotSumsArgs() = default;
  explicit SlotSumsArgs(const SlotSums& job)
      : tokens(static_cast<int>(job.slot_rows.shape[0])),
        top_k(static_cast<int>(job.slot_rows.shape[1])),
        row_bytes(static_cast<int>(job.rows.shape[1]) * size_of(job.rows.dtype)),
        slot_rows(job.slot_rows.as<int>()),
        rows(job.rows.as<std::byte>()),
        values(job.values.as<float>()),
        out(job.out.as<std::byte>()),
        slot_values(job.slot_values.as<float>()) {}
};

// Each lane has the row of one of a token's slots. A warp has registers for only kLoads loads at a time,
// which is too few to wait for memory. So it has L2 fetch the next token's rows meanwhile.
template <DType kType, int kLoads>
__device__ void sum_slots(const SlotSumsArgs& args, int warp, int warps) {
  const int lane = gpu::lane_index();
  const int stride = warps * static_cast<int>(gridDim.x);
  const auto start_of = [&](int row) { return args.rows + std::int64_t{row} * args.row_bytes; };
  const auto fetch = [&](int token) {
    return token < args.tokens && lane < args.top_k ? args.slot_rows[token * args.top_k + lane]
                                                    : SlotSums::kNone;
  };
  int token = warp * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
  int own = fetch(token);
#pragma unroll 1
  for (; token < args.tokens; token += stride) {
    const int next = fetch(token + stride);
    const float start = __any_sync(gpu::kAllLanes, own == SlotSums::kPoisoned) ? quiet_nan() : 0.0F;
    if (lane < args.top_k) args.slot_values[token * args.top_k + lane] = own >= 0 ? args.values[own] : start;
#pragma unroll 1
    for (int first = 0; first < args.row_bytes; first += gpu::kWarp * 16) {
      constexpr int kAhead = 4 * gpu::kWarp * 16;
      if (first % kAhead == 0) {
        const bool last = first + kAhead >= args.row_bytes;
        const int offset = last ? 0 : first + kAhead;
        if (const int row = last ? next : own; row >= 0) {
          asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start_of(row) + offset),
                       "r"(min(kAhead, args.row_bytes - offset)));
        }
        __syncwarp();
      }
      const int offset = first + lane * 16;
      gpu::Vec8 sums;
#pragma unroll
      for (float& sum : sums) sum = start;
#pragma unroll 1
      for (int slot = 0; slot < args.top_k; slot += kLoads) {
        uint4 loaded[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int row = __shfl_sync(gpu::kAllLanes, own, slot + i);
          loaded[i] = row >= 0 && offset < args.row_bytes
                          ? __ldcs(reinterpret_cast<const uint4*>(start_of(row) + offset))
                          : uint4{};
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          gpu::Vec8 values;
          gpu::unpack_vec8<kType>(loaded[i], values);
#pragma unroll
          for (int j = 0; j < 8; ++j) sums[j] += values[j];
        }
      }
      if (offset < args.row_bytes)
        __stcs(reinterpret_cast<uint4*>(args.out + std::int64_t{token} * args.row_bytes + offset),
               gpu::pack_vec8<kType>(sums));
    }
    own = next;
  }
}

}  // namespace tokenyard::sm90::wgrad
