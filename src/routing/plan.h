// Planning decides where every row goes. The CPU and the GPU run this same code.
//
// Steps that need a prefix sum are written for a *team*: one thread on the CPU, one block on the GPU. A team
// has lane(), size(), sync(), any(flag) and exclusive_sum(value, total), and all its lanes call them
// together.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "routing/route_layout.h"
#include "routing/window_layout.h"

namespace tokenyard {

// In place of a slot's expert.
inline constexpr std::int16_t kUnused = -1;
inline constexpr std::int16_t kBadId = -2;

TY_HD std::int16_t expert_of(std::int64_t id, const Shape& shape) {
  if (id < 0) return kUnused;
  return id < shape.experts ? static_cast<std::int16_t>(id) : kBadId;
}

// At the source, for one token. `want(owner)` marks the token for a rank, and says whether that is news.
template <class Want>
TY_HD Arrival plan_token(const WindowLayout& layout, int rank, const std::int16_t* experts, Want want) {
  const Shape& shape = layout.shape;
  Arrival arrival{};
  for (int slot = 0; slot < shape.top_k; ++slot) {
    if (experts[slot] == kBadId) arrival.poisoned = true;
    if (experts[slot] < 0) continue;
    const int owner = layout.placement.owner(experts[slot]);
    const bool first = want(owner);
    if (shape.invariant) {
      arrival.places |= std::uint64_t{1} << slot;
    } else if (owner == rank) {
      arrival.own = true;
    } else if (first) {
      arrival.places |= std::uint64_t{1} << shape.place(owner, slot);
    }
  }
  return arrival;
}

// At the receiver: packs the groups, clamped to `capacity`, and finds each source's first row in each.
template <class Team>
TY_HD void plan_groups(Team& team, const WindowLayout& layout, WindowView window, int groups, int align,
                       int capacity, const RouteView& route) {
  RouteHeader& header = route.header();
  if (team.lane() == 0) {
    header.rows_needed = 0;
    header.align = align;
  }
  int packed = 0;
  for (int first = 0; first < groups; first += team.size()) {
    const int group = first + team.lane();
    int count = 0;
    if (group < groups) {
      for (int source = 0; source < layout.shape.ranks; ++source) count += window.counts(source)[group];
    }
    const int padded = round_up(count, align);
    int total = 0;
    const int before = team.exclusive_sum(padded, total);
    const int start = packed + before;
    packed += total;
    if (group >= groups) continue;
    if (count > 0 && before + padded == total) header.rows_needed = start + count;
    const int clamped = start < capacity ? start : capacity;
    route.starts()[group] = clamped;
    route.counts()[group] = count < capacity - clamped ? count : capacity - clamped;
    int row = start;
    for (int source = 0; source < layout.shape.ranks; ++source) {
      window.first_rows(source)[group] = row;
      row += window.counts(source)[group];
    }
  }
  team.sync();
}

// At the receiver: lists the tokens to read. Each rank starts on the next one, so no outbox has all the
// readers.
template <class Team>
TY_HD void plan_visits(Team& team, const WindowLayout& layout, WindowView window, int rank,
                       const RouteView& route) {
  const int ranks = layout.shape.ranks;
  int words = 1;
  for (int source = 0; source < ranks; ++source) {
    const int used = ceil_div(window.tokens()[source], 32);
    words = used > words ? used : words;
  }
  int listed = 0;
  for (int first = 0; first < ranks * words; first += team.size()) {
    const int index = first + team.lane();
    const int source = (rank + 1 + index / words) % ranks;
    const int word = index % words;
    const bool real = index < ranks * words && word * 32 < window.tokens()[source];
    std::uint32_t bits = real ? window.wanted(source)[word] : 0;
    int total = 0;
    int next = listed + team.exclusive_sum(count_bits(bits), total);
    listed += total;
    if (index == (ranks - 1) * words) route.header().remote_visits = next;
    for (; bits != 0; bits &= bits - 1) route.visits()[next++] = {source, word * 32 + lowest_bit(bits), 0};
  }
  if (team.lane() == 0) route.header().visits = listed;
}

// At the receiver: the row of one slot of a visiting token.
TY_HD int plan_row(const WindowLayout& layout, WindowView own, WindowView source, int rank,
                   const Visit& visit, int slot, int capacity) {
  const int group = layout.placement.group(source.experts(visit.token)[slot], rank);
  if (group < 0) return kElsewhere;
  const int row = own.first_rows(visit.source)[group] + source.records(visit.token)[slot].index;
  return row < capacity ? row : kDropped;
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
