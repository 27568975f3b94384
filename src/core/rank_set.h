// A set of ranks as a bitmap of fixed size, so that kernels and the host can share one.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "tokenyard/limits.h"

namespace tokenyard {

struct RankSet {
  std::uint32_t words[kMaxRanks / 32] = {};

  TY_HD void add(int rank) { words[rank / 32] |= 1U << (rank % 32); }
  TY_HD void remove(int rank) { words[rank / 32] &= ~(1U << (rank % 32)); }
  TY_HD void add(const RankSet& others) {
    for (int i = 0; i < kMaxRanks / 32; ++i) words[i] |= others.words[i];
  }
  TY_HD bool empty() const {
    std::uint32_t all = 0;
    for (const std::uint32_t word : words) all |= word;
    return all == 0;
  }
  TY_HD bool has(int rank) const { return (words[rank / 32] >> (rank % 32) & 1U) != 0; }
};

}  // namespace tokenyard
