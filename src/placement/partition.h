// How the physical experts are divided among the ranks: each rank owns a consecutive range. A physical expert
// is one copy of an expert on one rank. Without a placement there is one of each, numbered by its id.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tokenyard {

// Ranks own consecutive experts, and the first `experts % ranks` ranks own one more.
class ExpertPartition {
 public:
  ExpertPartition() = default;
  ExpertPartition(int experts, int ranks)
      : share_(experts / ranks),
        larger_(experts % ranks),
        by_share_(reciprocal(share_)),
        by_larger_share_(reciprocal(share_ + 1)) {}

  TY_HD int first(int rank) const { return rank * share_ + (rank < larger_ ? rank : larger_); }
  TY_HD int count(int rank) const { return share_ + (rank < larger_ ? 1 : 0); }
  TY_HD int most() const { return count(0); }

  TY_HD int owner(int expert) const {
    const bool early = expert < first(larger_);
    const auto dividend =
        static_cast<std::uint64_t>(static_cast<std::uint32_t>(early ? expert : expert - larger_));
    return static_cast<int>(dividend * (early ? by_larger_share_ : by_share_) >> kShift);
  }

  // The expert's group on `rank`, or -1 if `rank` does not own it or it is negative.
  TY_HD int group(int expert, int rank) const {
    const int index = expert - first(rank);
    return index >= 0 && index < count(rank) ? index : -1;
  }

 private:
  // A GPU divides slowly. With both numbers below 2^15, multiplying by this and shifting is exact.
  static constexpr int kShift = 30;
  static std::uint32_t reciprocal(int divisor) { return divisor == 0 ? 0 : ceil_div(1 << kShift, divisor); }

  int share_ = 0;
  int larger_ = 0;
  std::uint32_t by_share_ = 0;
  std::uint32_t by_larger_share_ = 0;
};

}  // namespace tokenyard
