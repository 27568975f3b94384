// Which rank owns which expert.
#pragma once

#include "core/portable.h"

namespace tokenyard {

// Ranks own consecutive experts, and the first `experts % ranks` ranks own one more.
class Placement {
 public:
  Placement() = default;
  Placement(int experts, int ranks) : share_(experts / ranks), larger_(experts % ranks) {}

  TY_HD int first(int rank) const { return rank * share_ + (rank < larger_ ? rank : larger_); }
  TY_HD int count(int rank) const { return share_ + (rank < larger_ ? 1 : 0); }
  TY_HD int most() const { return count(0); }

  TY_HD int owner(int expert) const {
    return expert < first(larger_) ? expert / (share_ + 1) : (expert - larger_) / share_;
  }

  // The expert's group on `rank`, or -1 if `rank` does not own it or it is negative.
  TY_HD int group(int expert, int rank) const {
    const int index = expert - first(rank);
    return index >= 0 && index < count(rank) ? index : -1;
  }

 private:
  int share_ = 0;
  int larger_ = 0;
};

}  // namespace tokenyard
