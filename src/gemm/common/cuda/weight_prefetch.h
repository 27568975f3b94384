// A decoding layer's first kernel starts while the router still runs, and memory is idle until it has the
// ids. With about as many slots as experts, most experts will be chosen. So it has L2 fetch a part of each.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/divisor.h"
#include "gemm/common/alignment.h"

namespace tokenyard::gpu {

// The pieces are spread over each expert, so that memory stays busy while a GEMM reads them from L2.
class WeightPrefetch {
 public:
  WeightPrefetch() = default;

  // `bytes` is what memory can deliver before the GEMM asks for its first weights.
  WeightPrefetch(const Tensor& stack, std::int64_t slots, std::int64_t bytes)
      : first_(stack.as<std::byte>()),
        expert_step_(stack.strides[0] * size_of(stack.dtype)),
        experts_(static_cast<int>(stack.shape[0])) {
    if (!is_aligned_along(stack, 2) || slots > kMostRows * stack.shape[0]) return;
    const double chosen = -std::expm1(-static_cast<double>(slots) / int{experts_});
    const std::int64_t room = (stack.shape[1] - 1) * stack.strides[1] * size_of(stack.dtype) / kPieceBytes;
    const std::int64_t each =
        std::min(static_cast<std::int64_t>(chosen * bytes) / kPieceBytes / stack.shape[0], room);
    if (each == 0) return;
    pieces_ = static_cast<int>(each) * experts_;
    piece_step_ = room / each * kPieceBytes;
  }

  explicit operator bool() const { return pieces_ > 0; }

#ifdef __CUDACC__
  // One warp of each block calls it. It may come before await_previous_kernel(), since it reads nothing.
  __device__ void start() const {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (int piece = static_cast<int>(threadIdx.x % 32 * gridDim.x + blockIdx.x); piece < pieces_;
         piece += 32 * static_cast<int>(gridDim.x)) {
      const std::byte* from = first_ + piece % experts_ * expert_step_ + piece / experts_ * piece_step_;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPieceBytes));
    }
#endif
  }
#endif

 private:
  static constexpr int kPieceBytes = 8192;
  static constexpr std::int64_t kMostRows = 32;  // An expert. With more, memory is not what limits the layer.

  const std::byte* first_ = nullptr;
  std::int64_t expert_step_ = 0;
  std::int64_t piece_step_ = 0;
  Divisor experts_;
  int pieces_ = 0;
};

}  // namespace tokenyard::gpu
