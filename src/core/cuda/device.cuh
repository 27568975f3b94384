// What all kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "core/cuda/runtime.h"
#include "core/number.h"

namespace tokenyard::gpu {

inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
}

__device__ inline std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return dynamic_shared;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ T& in_shared(std::uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// The same value, which the compiler will now keep in a register rather than work out again inside a loop.
__device__ inline std::uint32_t held(std::uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// Kernels launch as programmatic dependents, so each calls this before it touches global memory.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Once every block has called this, the next kernel may start, and run up to its await_previous_kernel().
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// This warp's share of a list: entries first, first + stride, and so on. Neighbouring entries go to different
// blocks, so that a short list still spreads over the SMs.
struct WarpShare {
  __device__ WarpShare(int warp, int warps)
      : first(warp * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x)),
        stride(warps * static_cast<int>(gridDim.x)) {}
  std::int64_t first;
  int stride;
};

// A barrier among `threads` threads of the block. Number 0 belongs to __syncthreads.
__device__ inline void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Counts this warp at such a barrier without waiting there.
__device__ inline void arrive_threads(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The sum of `value` over this lane and those below it.
template <class T>
__device__ T inclusive_warp_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

// Two 16-bit floats in a register, the first in the low half.
template <DType kType>
__device__ std::uint32_t pack(float low, float high) {
  if constexpr (kType == DType::kBFloat16) {
    return same_bits<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  } else {
    return same_bits<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  }
}

template <DType kType>
__device__ float2 unpack(std::uint32_t pair) {
  if constexpr (kType == DType::kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    return __half22float2(same_bits<__half2_raw>(pair));
  }
}

}  // namespace tokenyard::gpu
