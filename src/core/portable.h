// Small pieces for code that is compiled for both the host and the device.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda/atomic>
#define TY_HD __host__ __device__ __forceinline__
#define TY_HD_COLD inline __host__ __device__ __noinline__
#else
#define TY_HD inline
#define TY_HD_COLD inline
#endif

#ifdef __CUDA_ARCH__
#define TY_NO_UNROLL _Pragma("unroll 1")
#else
#define TY_NO_UNROLL
#endif

namespace tokenyard {

template <class T>
TY_HD constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class T>
TY_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

TY_HD int count_bits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

// The index of the lowest bit that is set.
TY_HD int lowest_bit(std::uint32_t bits) { return count_bits(~bits & (bits - 1)); }

// Whoever reads this value with load_acquire, on any device or the host, also sees all that came before it.
template <class T>
TY_HD void store_release(T& place, T value) {
#ifdef __CUDA_ARCH__
  cuda::atomic_ref<T, cuda::thread_scope_system>(place).store(value, cuda::memory_order_release);
#else
  std::atomic_ref<T>(place).store(value, std::memory_order_release);
#endif
}

// The same, for a value whose readers need only what earlier kernels wrote. On a GPU that saves a fence.
template <class T>
TY_HD void store_unfenced(T& place, T value) {
#ifdef __CUDA_ARCH__
  cuda::atomic_ref<T, cuda::thread_scope_system>(place).store(value, cuda::memory_order_relaxed);
#else
  store_release(place, value);
#endif
}

// On a GPU nothing waits for it.
TY_HD void add_to(std::uint64_t& counter, std::uint64_t amount) {
#ifdef __CUDA_ARCH__
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&counter), "l"(amount));
#else
  std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
#endif
}

// On a GPU, later loads do not wait for it.
template <class T>
TY_HD T load_unfenced(T& place) {
#ifdef __CUDA_ARCH__
  return cuda::atomic_ref<T, cuda::thread_scope_system>(place).load(cuda::memory_order_relaxed);
#else
  return std::atomic_ref<T>(place).load(std::memory_order_acquire);
#endif
}

template <class T>
TY_HD T load_acquire(T& place) {
#ifdef __CUDA_ARCH__
  return cuda::atomic_ref<T, cuda::thread_scope_system>(place).load(cuda::memory_order_acquire);
#else
  return std::atomic_ref<T>(place).load(std::memory_order_acquire);
#endif
}

}  // namespace tokenyard
