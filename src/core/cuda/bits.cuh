// Single instructions on the bits of a register, which the compiler would otherwise split or widen.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/cuda/device.cuh"

namespace tokenyard::gpu {

// Any function of three operands.
template <int kTable>
__device__ std::uint32_t lop3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTable));
  return result;
}
inline constexpr int kAndOr = 0xea;   // (a & b) | c
inline constexpr int kSelect = 0xe4;  // c ? a : b

// As __byte_perm, but a digit with its top bit set gives 8 copies of its byte's top bit.
__device__ inline std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t digits) {
  std::uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(digits));
  return bytes;
}

// The low halves of two registers.
__device__ inline std::uint32_t join(std::uint32_t first, std::uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}

// kSize bytes of shared memory. In C++, the compiler would carry them around a loop in 16 bits, and clear the
// rest of the register again.
template <int kSize>
__device__ std::uint32_t load_widened(std::uint32_t address, int offset) {
  std::uint32_t value = 0;
  asm volatile("{ .reg .u32 at; add.u32 at, %1, %2; ld.shared.u%3 %0, [at]; }"
               : "=r"(value)
               : "r"(address), "r"(offset), "n"(8 * kSize));
  return value;
}

// Arithmetic on two 16-bit floats in a register.
template <DType kType>
class Pairs {
 public:
  __device__ static std::uint32_t times(std::uint32_t a, std::uint32_t b) {
    return bits(__hmul2(of(a), of(b)));
  }
  __device__ static std::uint32_t minus(std::uint32_t a, std::uint32_t b) {
    return bits(__hsub2(of(a), of(b)));
  }

  // One half in both. The instruction that takes it does that for nothing.
  __device__ static std::uint32_t twice(std::uint32_t two, int half) {
    const Pair pair = of(two);
    return bits(half == 0 ? Pair(pair.x, pair.x) : Pair(pair.y, pair.y));
  }

 private:
  using Pair = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162, __half2>;
  using Raw = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162_raw, __half2_raw>;

  __device__ static Pair of(std::uint32_t two) { return Pair(same_bits<Raw>(two)); }
  __device__ static std::uint32_t bits(const Pair& pair) { return same_bits<std::uint32_t>(Raw(pair)); }
};

}  // namespace tokenyard::gpu
