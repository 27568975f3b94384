// Ranks values as integers, so that a tie, -inf and NaN are treated alike on every back end.
//
// A ThreadGroup is the threads that work together: a warp, or one thread on the CPU. Each has a lane() below
// kSize. max(value) and sum(value) give each the result over all of them, max_among(lanes, value) over its
// neighbours, and sync() shows each what the others have written.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/number.h"

namespace tokenyard {

// Larger for a larger value, and largest for NaN. That of -inf is kMasked.
using SortKey = std::uint32_t;
inline constexpr SortKey kMasked = 0;

TY_HD SortKey to_key(float value) {
  // The sum turns -0 into 0.
  const auto bits = same_bits<std::uint32_t>(value + 0.0F);
  const SortKey ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return std::isnan(value) ? ~0U : value == -INFINITY ? kMasked : ordered;
}

TY_HD float from_key(SortKey key) { return same_bits<float>(key >> 31 != 0 ? key & 0x7fffffffU : ~key); }

// A key and its index. Of two with the same key, the lower index is larger.
using IndexedKey = std::uint64_t;
inline constexpr IndexedKey kAboveAll = ~IndexedKey{0};

TY_HD IndexedKey indexed_key(SortKey key, int index) { return IndexedKey{key} << 32 | (INT32_MAX - index); }
TY_HD SortKey key_of(IndexedKey entry) { return static_cast<SortKey>(entry >> 32); }
TY_HD int index_of(IndexedKey entry) { return INT32_MAX - static_cast<int>(entry & INT32_MAX); }

// The best that is below `limit`, of the keys first, first + stride and so on. With none, its key is kMasked.
// It reads kAtOnce keys without a branch, so that they are all in flight together.
template <int kAtOnce>
TY_HD IndexedKey best_below(IndexedKey limit, const SortKey* keys, int first, int end, int stride) {
  IndexedKey best = 0;
  TY_NO_UNROLL
  do {
    IndexedKey entries[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * stride;
      const IndexedKey entry = indexed_key(keys[std::min(index, end - 1)], index);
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

// Gives all the threads the keys in falling order. Each lane holds the best that is left of every kSize-th
// key, so a step searches only those of the lane that has just won.
template <class ThreadGroup>
class TopKSelector {
 public:
  TY_HD TopKSelector(const SortKey* keys, int count)
      : keys_(keys),
        count_(count),
        own_(best_below<4>(kAboveAll, keys, ThreadGroup::lane(), count, ThreadGroup::kSize)) {}

  TY_HD IndexedKey next() {
    const IndexedKey winner = ThreadGroup::max(own_);
    const int lane = index_of(winner) & (ThreadGroup::kSize - 1);
    const IndexedKey successor =
        ThreadGroup::max(best_below<1>(winner, keys_, lane + ThreadGroup::lane() * ThreadGroup::kSize, count_,
                                       ThreadGroup::kSize * ThreadGroup::kSize));
    if (lane == ThreadGroup::lane()) own_ = successor;
    return winner;
  }

 private:
  const SortKey* keys_;
  int count_;
  IndexedKey own_;
};

}  // namespace tokenyard
