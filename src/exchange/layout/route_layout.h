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

// A received token: one that has at least one slot on this rank. Its source may be this rank itself.
struct alignas(16) RecvToken {
  std::int32_t source;
  std::int32_t token;
  std::int32_t place;  // Where this rank's sum for it goes, in the source's inbox.
};

// What combine will bring for one of this rank's own tokens.
struct alignas(16) ExpectedSums {
  std::uint64_t places;   // A bit for each inbox place that gets a row.
  std::int8_t own_place;  // The place for this rank's own sum, which is not in `places`, or -1.
  bool poisoned;          // It had a bad id.
};

struct RouteHeader {
  std::int32_t rows_needed;
  std::int32_t remote_tokens;
  std::int32_t recv_tokens;
  std::int32_t align;
  std::uint32_t dispatch;  // The number of the call that made it.
  std::uint32_t epoch;     // As in EpochInfo.
  std::uint32_t padding[2];
};

class RouteView {
 public:
  RouteView() = default;

  TY_HD RouteView(const Shape& shape, int groups, int tokens)
      : top_k_(shape.top_k), max_tokens_(shape.max_tokens) {
    const std::int64_t recv_tokens = std::int64_t{shape.ranks} * shape.max_tokens;
    counts_ = kStarts + groups;
    expected_sums_ = round_up<std::int64_t>(counts_ + groups, 4);
    recv_tokens_ = expected_sums_ + std::int64_t{tokens} * 4;
    rows_ = recv_tokens_ + recv_tokens * 4;
    words_ = rows_ + (recv_tokens + (shape.relayed ? tokens : 0)) * shape.top_k;
  }

  // Offsets and sizes, in words.
  static constexpr int kRowsNeeded = 0, kRemoteTokens = 1, kStarts = 8;
  std::int64_t counts_offset() const { return counts_; }
  std::int64_t recv_tokens_offset() const { return recv_tokens_; }
  std::int64_t words() const { return words_; }

  TY_HD void attach(std::int32_t* base) { base_ = base; }

  TY_HD RouteHeader& header() const { return *reinterpret_cast<RouteHeader*>(base_); }
  TY_HD std::int32_t* starts() const { return base_ + kStarts; }
  TY_HD std::int32_t* counts() const { return base_ + counts_; }
  TY_HD ExpectedSums* expected_sums() const {
    return reinterpret_cast<ExpectedSums*>(base_ + expected_sums_);
  }
  TY_HD RecvToken* recv_tokens() const { return reinterpret_cast<RecvToken*>(base_ + recv_tokens_); }

  // The row of each slot of a received token.
  TY_HD std::int32_t* rows(int source, int token) const {
    return base_ + rows_ + (std::int64_t{source} * max_tokens_ + token) * top_k_;
  }

  // The expert of each slot of one of this rank's own tokens. Only a relayed exchange keeps them.
  TY_HD std::int32_t* own_experts(const Shape& shape, int token) const { return rows(shape.ranks, token); }

  int max_tokens = 0;  // On any rank, as far as the route's dispatch was told.

 private:
  std::int32_t* base_ = nullptr;
  int top_k_ = 0;
  int max_tokens_ = 0;
  std::int64_t counts_ = 0, expected_sums_ = 0, recv_tokens_ = 0, rows_ = 0, words_ = 0;
};

static_assert(sizeof(RecvToken) == 16 && sizeof(ExpectedSums) == 16 &&
              sizeof(RouteHeader) == 4UL * RouteView::kStarts);

}  // namespace tokenyard
