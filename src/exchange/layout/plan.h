// Planning decides where every row goes. The CPU and the GPU run this same code.
//
// It is written for a set of `Threads` that work together: SingleThread on the CPU, and BlockThreads on a
// GPU. All of them call these together:
//
//   lane(), size()                        this thread's index, and the number of threads
//   sync()                                a barrier
//   any(flag)                             whether `flag` is true in any of them
//   exclusive_sum(value, total)           the sum of `value` over the lanes before this one, and over all
//   for_each_bit(bits, key, first, body)  calls body(key, bit, number) for each set bit, from `first` on
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/layout/expert_map.h"
#include "exchange/layout/route_layout.h"

namespace tokenyard {

// At the source: adds one slot to what combine will bring for the token whose slots have `expert(slot)`.
template <class Expert>
TY_HD void plan_slot(const WindowLayout& layout, int rank, Expert expert, int slot, ExpectedSums& expected) {
  const Shape& shape = layout.shape;
  const auto owner_of = [&](int any) { return expert(any) < 0 ? -1 : layout.partition.owner(expert(any)); };
  if (expert(slot) == kBadId) expected.poisoned = true;
  const int owner = owner_of(slot);
  if (owner < 0) return;
  if (shape.invariant) {
    expected.places |= std::uint64_t{1} << slot;
    return;
  }
  int first = 0;
  while (shape.places_by_slot() && owner_of(first) != owner) ++first;
  if (owner == rank) {
    expected.own_place = static_cast<std::int8_t>(shape.place(owner, first));
  } else {
    expected.places |= std::uint64_t{1} << shape.place(owner, first);
  }
}

// The same for all of its slots.
template <class Expert>
TY_HD ExpectedSums plan_token(const WindowLayout& layout, int rank, Expert expert) {
  ExpectedSums expected{0, -1, false};
  for (int slot = 0; slot < layout.shape.top_k; ++slot) plan_slot(layout, rank, expert, slot, expected);
  return expected;
}

// Groups follow each other at multiples of `align`, or with a `stride` each has that many rows of room.
struct Packing {
  int align = 1;
  int stride = 0;
};

// At the receiver: packs the groups, clamped to `capacity`. It writes each source's first row in each group
// to `first_rows`, which is [ranks, most_groups], and adds each group's rows to `counters` unless that is
// null. `metadata(source)` is this rank's window, seen at the buffer that `source` chose.
template <class Threads, class Metadata>
TY_HD void plan_groups(Threads& threads, const WindowLayout& layout, Metadata metadata, int groups,
                       Packing packing, int capacity, const RouteView& route, std::int32_t* first_rows,
                       std::uint64_t* counters) {
  RouteHeader& header = route.header();
  if (threads.lane() == 0) {
    header.rows_needed = 0;
    header.align = packing.align;
  }
  int packed = 0;
  for (int first = 0; first < groups; first += threads.size()) {
    const int group = first + threads.lane();
    int count = 0;
    if (group < groups) {
      for (int source = 0; source < layout.shape.ranks; ++source)
        count += metadata(source).counts(source)[group];
    }
    // With a stride, the sum comes to the capacity plus the rows that do not fit.
    const int taken = group < groups && count < packing.stride ? packing.stride : count;
    const int padded = round_up(taken, packing.align);
    int total = 0;
    const int before = threads.exclusive_sum(padded, total);
    const int after_others = packed + before;
    packed += total;
    if (group >= groups) continue;
    if (taken > 0 && before + padded == total) header.rows_needed = after_others + taken;
    const int start = packing.stride != 0 ? group * packing.stride : after_others;
    if (counters != nullptr) add_to(counters[group], count);
    const int clamped = start < capacity ? start : capacity;
    route.starts()[group] = clamped;
    const int room = packing.stride != 0 ? packing.stride : capacity - clamped;
    route.counts()[group] = count < room ? count : room;
    int row = start;
    for (int source = 0; source < layout.shape.ranks; ++source) {
      const int rows = metadata(source).counts(source)[group];
      first_rows[source * layout.most_groups + group] = row;
      row += rows;
    }
  }
  threads.sync();
}

// At the receiver: one word of the bitmap of the tokens of `source` that it needs. The bits past the source's
// last token are left over from earlier calls, so they are masked.
template <class Metadata>
TY_HD std::uint32_t wanted_word(const WindowLayout& layout, const Metadata& metadata, int source, int word) {
  const std::uint32_t stored = word < layout.token_words ? metadata.wanted(source)[word] : 0;
  const std::int64_t left = metadata.tokens()[source] - std::int64_t{word} * 32;
  if (left <= 0) return 0;
  return left < 32 ? stored & ((1U << left) - 1) : stored;
}

// At the receiver: lists the tokens to read, 32 from each source in turn. So every link is busy all the time,
// and the ranks that need a token read it at about the same time, while it is still in its source's L2 cache.
template <class Threads, class Metadata>
TY_HD void plan_recv_tokens(Threads& threads, const WindowLayout& layout, Metadata metadata, int rank,
                            const RouteView& route) {
  const int ranks = layout.shape.ranks;
  int listed = 0;
  int own = 0;
  bool more = true;
  for (int first = 0; more; first += threads.size()) {
    const int index = first + threads.lane();
    const int source = (rank + 1 + index) % ranks;
    const int word = index / ranks;
    const std::uint32_t bits = wanted_word(layout, metadata(source), source, word);
    // One sum counts all tokens in its low half, and this rank's own in its high half.
    int totals = 0;
    const int next =
        listed + threads.exclusive_sum(count_bits(bits) * (source == rank ? 0x10001 : 1), totals) % 0x10000;
    listed += totals % 0x10000;
    own += totals / 0x10000;
    threads.for_each_bit(bits, word * ranks + source, next, [&](int key, int bit, int number) {
      route.recv_tokens()[number] = {key % ranks, key / ranks * 32 + bit, 0};
    });

    const int next_word = (first + threads.size()) / ranks;
    bool longer = false;
    for (int peer = threads.lane(); peer < ranks && !longer; peer += threads.size())
      longer = next_word < ceil_div(metadata(peer).tokens()[peer], 32);
    more = threads.any(longer);
  }
  if (threads.lane() != 0) return;
  route.header().recv_tokens = listed;
  route.header().remote_tokens = listed - own;
}

// At the receiver: numbers the tokens that it needs, by source and token. Calls found(source, word, first)
// for each word of their bits, and ended(source, end) for each source. Returns how many there are.
template <class Threads, class Metadata, class Found, class Ended>
TY_HD int number_tokens(Threads& threads, const WindowLayout& layout, Metadata metadata, Found found,
                        Ended ended) {
  int words = 1;
  for (int source = 0; source < layout.shape.ranks; ++source) {
    const int needed = ceil_div(metadata(source).tokens()[source], 32);
    words = needed > words ? needed : words;
  }
  int numbered = 0;
  for (int first = 0; first < layout.shape.ranks * words; first += threads.size()) {
    const int source = (first + threads.lane()) / words, word = (first + threads.lane()) % words;
    const bool real = source < layout.shape.ranks;
    const int count = real ? count_bits(wanted_word(layout, metadata(source), source, word)) : 0;
    int total = 0;
    const int before = numbered + threads.exclusive_sum(count, total);
    numbered += total;
    if (count != 0) found(source, word, before);
    if (real && word == words - 1) ended(source, before + count);
  }
  return numbered;
}

// The rows between a group and the next multiple of `align`, which dispatch clears.
struct Gap {
  int begin;
  int end;
};

TY_HD Gap gap_after(const RouteView& route, int group, int capacity) {
  const int begin = route.starts()[group] + route.counts()[group];
  const std::int64_t end = round_up<std::int64_t>(begin, route.header().align);
  return {begin, end < capacity ? static_cast<int>(end) : capacity};
}

}  // namespace tokenyard
