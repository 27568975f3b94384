// TMA without a tensor map, for bytes that are contiguous.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenyard::tma {

// `to` and `barrier` are in shared memory. Both addresses and `bytes` are multiples of 16.
__device__ inline void load_bulk(std::uint32_t to, const std::byte* from, int bytes, std::uint32_t barrier,
                                 std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], "
      "%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

}  // namespace tokenyard::tma
