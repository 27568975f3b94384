// cp.async and ldmatrix, which every supported GPU has.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/cuda/device.cuh"

namespace tokenyard::gpu {

// Reads `valid` bytes, and writes them and then zeros, kBytes in all. Both addresses are multiples of kBytes.
template <int kBytes>
__device__ void copy_async(std::uint32_t to, const std::byte* from, int valid = kBytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(valid),
                 "n"(kBytes)
                 : "memory");
  }
}

// 16 bytes, or else zeros. It takes fewer instructions than a count of valid bytes does.
__device__ inline void copy_or_clear_async(std::uint32_t to, const std::byte* from, bool copy) {
  asm volatile(
      "{ .reg .pred clear; setp.eq.u32 clear, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, "
      "clear; }" ::"r"(to),
      "l"(from), "r"(copy ? 1U : 0U)
      : "memory");
}

// The 128 bytes that `address` lies in.
__device__ inline void prefetch_to_l2(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending commits of this thread.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 × 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 name the rows of matrix i.
template <bool kTransposed = false>
__device__ void load_matrices(std::uint32_t (&to)[4], std::uint32_t row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// Where 16 bytes of a 128-byte line lie, so that 8 lines can be read at once. It is TMA's 128-byte swizzle.
__device__ inline int swizzled(int line, int chunk) { return line * 128 + (chunk ^ (line & 7)) * 16; }

}  // namespace tokenyard::gpu
