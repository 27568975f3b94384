// Ranks values as integers, so that a tie, -inf and NaN fare the same on every back end.
//
// A Team is the threads that work together: a warp, or one thread on the CPU. Each has a lane() below kSize.
// max(value) and sum(value) give each the result over the team, max_among(lanes, value) over its neighbours,
// and sync() shows each what the others have written.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/number.h"

namespace tokenyard {

// Larger for a larger value, and largest for NaN. That of -inf is kClosed.
using SortKey = std::uint32_t;
inline constexpr SortKey kClosed = 0;

TY_HD SortKey to_key(float value) {
  // The sum turns -0 into 0.
  const auto bits = same_bits<std::uint32_t>(value + 0.0F);
  const SortKey ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return std::isnan(value) ? ~0U : value == -INFINITY ? kClosed : ordered;
}

TY_HD float from_key(SortKey key) { return same_bits<float>(key >> 31 != 0 ? key & 0x7fffffffU : ~key); }

// A key and its index. Of two with the same key, the lower index is larger.
using Standing = std::uint64_t;
inline constexpr Standing kAboveAll = ~Standing{0};

TY_HD Standing standing(SortKey key, int index) { return Standing{key} << 32 | (INT32_MAX - index); }
TY_HD SortKey key_of(Standing entry) { return static_cast<SortKey>(entry >> 32); }
TY_HD int index_of(Standing entry) { return INT32_MAX - static_cast<int>(entry & INT32_MAX); }

// The best that is below `limit`, of the keys first, first + stride and so on. With none, its key is kClosed.
// It reads kAtOnce keys without a branch, so that they are all in flight together.
template <int kAtOnce>
TY_HD Standing best_below(Standing limit, const SortKey* keys, int first, int end, int stride) {
  Standing best = 0;
  TY_NO_UNROLL
  do {
    Standing entries[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * stride;
      const Standing entry = standing(keys[std::min(index, end - 1)], index);
      entries[i] = index < end && entry < limit ? entry : 0;
    }
    for (int distance = 1; distance < kAtOnce; distance *= 2) {
      for (int i = 0; i < kAtOnce; i += 2 * distance)
        entries[i] = std::max(entries[i], entries[i + distance]);
    }
    best = std::max(best, entries[0]);
    first += kAtOnce * stride;
  } while (first < end);
  return best;
}

// Gives a whole team the keys in falling order. Each lane holds the best that is left of every kSize-th key,
// so a step searches only those of the lane that has just won.
template <class Team>
class Tournament {
 public:
  TY_HD Tournament(const SortKey* keys, int count)
      : keys_(keys), count_(count), own_(best_below<4>(kAboveAll, keys, Team::lane(), count, Team::kSize)) {}

  TY_HD Standing next() {
    const Standing winner = Team::max(own_);
    const int lane = index_of(winner) & (Team::kSize - 1);
    const Standing successor = Team::max(
        best_below<1>(winner, keys_, lane + Team::lane() * Team::kSize, count_, Team::kSize * Team::kSize));
    if (lane == Team::lane()) own_ = successor;
    return winner;
  }

 private:
  const SortKey* keys_;
  int count_;
  Standing own_;
};

}  // namespace tokenyard
