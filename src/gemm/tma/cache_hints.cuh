// The L2 policies and the multicast mask that TMA loads take.
#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/common/tiles.h"

namespace tokenyard::tma {

inline constexpr auto kEvictNormal = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
inline constexpr auto kEvictFirst = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
inline constexpr std::uint16_t kBothBlocks = 0b11;

// See TilePlan::evict_weights_first.
template <class Args>
__device__ std::uint64_t weight_policy(const Args& args, const Tile& tile) {
  return tile.whole_group && args.evict_weights_first ? kEvictFirst : kEvictNormal;
}

}  // namespace tokenyard::tma
