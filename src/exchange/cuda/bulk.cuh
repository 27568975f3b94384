// TMA copies of rows. GPUs before Hopper have no TMA, so there these functions are empty and the kernels take
// their plain loads instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#include "core/cuda/device.cuh"
#include "tokenyard/limits.h"

namespace tokenyard::gpu {

// Kernels that are never launched without TMA return at once, which keeps their code out of the build.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasTma = false;
#else
inline constexpr bool kHasTma = true;
#endif

// A lane holds slots `lane` and `lane + 32` of a token.
inline constexpr int kSlotsPerLane = kMaxTopK / kWarp;

// How long L2 should keep what a copy touches. Rows that are used once must not push out those that peers
// share.
enum class L2Policy : std::uint8_t { kEvictNormal, kEvictFirst };

__device__ inline std::uint64_t cache_policy(L2Policy eviction) {
  std::uint64_t policy = 0;
  if (eviction == L2Policy::kEvictFirst) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline void init_barrier(std::uint64_t* barrier) {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::mbarrier_init(barrier, 1);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
#endif
}

// One lane starts the load. `barrier` completes a phase when the bytes have landed. With shared::cluster,
// this would be a system call on sm_120.
__device__ inline void bulk_load(std::byte* to, const std::byte* from, std::uint32_t bytes,
                                 std::uint64_t* barrier, L2Policy eviction) {
#if __CUDA_ARCH__ >= 900
  namespace ptx = cuda::ptx;
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier, bytes);
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy(eviction))
      : "memory");
#endif
}

__device__ inline void await_load(std::uint64_t* barrier, std::uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  while (!cuda::ptx::mbarrier_try_wait_parity(barrier, parity)) {
  }
#endif
}

__device__ inline void bulk_store(std::byte* to, const std::byte* from, std::uint32_t bytes,
                                  L2Policy eviction) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes), "l"(cache_policy(eviction))
               : "memory");
#endif
}

// Waits until this lane's stores have read their shared memory.
__device__ inline void await_stores_read() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::cp_async_bulk_commit_group();
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
#endif
}

// Stores must have completed, not merely left shared memory, before a flag vouches for them.
__device__ inline void await_stores_done() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::cp_async_bulk_commit_group();
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
  cuda::ptx::fence_proxy_async();
#endif
}

// Each lane calls this after its writes to shared memory that a TMA store is to read.
__device__ inline void fence_before_bulk_store() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
#endif
}

// Orders what this thread has seen of global memory before the TMA loads that it starts next.
__device__ inline void fence_before_bulk_loads() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
#endif
}

}  // namespace tokenyard::gpu
