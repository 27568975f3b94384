// What a Route holds, in one int32 tensor. Kernels take every row's place from here.
//
// The tensor is sized for the worst case, a few bytes a slot, so it can be allocated before any count is
// known. Only the entries of real tokens are ever touched.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "exchange/layout/shape.h"

namespace tokenyard {

// In place of a slot's row.
inline constexpr int kElsewhere = -1;  // Unused, or another rank's.
inline constexpr int kDropped = -2;    // This rank's, but past the capacity.

// A token that has at least one slot on this rank.
struct alignas(16) Visit {
  std::int32_t source;
  std::int32_t token;
  std::int32_t place;  // In the source's inbox.
};

// What combine will bring for one of this rank's own tokens.
struct alignas(16) Arrival {
  std::uint64_t places;  // A bit for each inbox place that gets a row.
  std::int8_t
      own_place;  // Apart from those, where the sum of this rank's own slots may go. -1 if it has none.
  bool poisoned;  // It had a bad id.
};

struct RouteHeader {
  std::int32_t rows_needed;
  std::int32_t remote_visits;
  std::int32_t visits;
  std::int32_t align;
  std::uint32_t dispatch;  // The number of the call that made it.
  std::uint32_t epoch;     // As in Terms.
  std::uint32_t padding[2];
};

class RouteView {
 public:
  RouteView() = default;

  TY_HD RouteView(const Shape& shape, int groups, int tokens)
      : top_k_(shape.top_k), max_tokens_(shape.max_tokens) {
    const std::int64_t visits = std::int64_t{shape.ranks} * shape.max_tokens;
    counts_ = kStarts + groups;
    arrivals_ = round_up<std::int64_t>(counts_ + groups, 4);
    visits_ = arrivals_ + std::int64_t{tokens} * 4;
    rows_ = visits_ + visits * 4;
    words_ = rows_ + (visits + (shape.relayed ? tokens : 0)) * shape.top_k;
  }

  // Offsets and sizes, in words.
  static constexpr int kRowsNeeded = 0, kRemoteVisits = 1, kStarts = 8;
  std::int64_t counts_offset() const { return counts_; }
  std::int64_t visits_offset() const { return visits_; }
  std::int64_t words() const { return words_; }

  TY_HD void attach(std::int32_t* base) { base_ = base; }

  TY_HD RouteHeader& header() const { return *reinterpret_cast<RouteHeader*>(base_); }
  TY_HD std::int32_t* starts() const { return base_ + kStarts; }
  TY_HD std::int32_t* counts() const { return base_ + counts_; }
  TY_HD Arrival* arrivals() const { return reinterpret_cast<Arrival*>(base_ + arrivals_); }
  TY_HD Visit* visits() const { return reinterpret_cast<Visit*>(base_ + visits_); }

  // The row of each slot of a visiting token.
  TY_HD std::int32_t* rows(int source, int token) const {
    return base_ + rows_ + (std::int64_t{source} * max_tokens_ + token) * top_k_;
  }

  // The expert of each slot of one of this rank's own tokens. Only a relayed exchange keeps them.
  TY_HD std::int32_t* own_experts(const Shape& shape, int token) const { return rows(shape.ranks, token); }

 private:
  std::int32_t* base_ = nullptr;
  int top_k_ = 0;
  int max_tokens_ = 0;
  std::int64_t counts_ = 0, arrivals_ = 0, visits_ = 0, rows_ = 0, words_ = 0;
};

static_assert(sizeof(Visit) == 16 && sizeof(Arrival) == 16 &&
              sizeof(RouteHeader) == 4UL * RouteView::kStarts);

}  // namespace tokenyard
