#include "placement/placement.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>

#include "core/checks.h"
#include "placement/partition.h"
#include "placement/replicas.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

ExpertsByRank consecutive(int experts, int ranks) {
  const Placement shares(experts, ranks);
  ExpertsByRank placement(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    placement[rank].resize(shares.count(rank));
    std::iota(placement[rank].begin(), placement[rank].end(), shares.first(rank));
  }
  return placement;
}

// Unless the ranks' lengths are those of an even split, each is given as many seats as the longest needs.
int count_seats(const ExpertsByRank& placement) {
  const std::int64_t ranks = std::ssize(placement);
  std::int64_t listed = 0, most = 0;
  for (const std::vector<int>& own : placement) {
    listed += std::ssize(own);
    most = std::max(most, std::ssize(own));
  }
  bool even = true;
  for (int rank = 0; rank < ranks; ++rank)
    even = even && std::ssize(placement[rank]) == (listed + ranks - 1 - rank) / ranks;
  const std::int64_t seats = even ? listed : most * ranks;
  require_range(even ? "the number of entries in placement" : "ranks × the longest list in placement", seats,
                1, kMaxExperts);
  return static_cast<int>(seats);
}

void check_experts(const ExpertsByRank& placement, int experts, bool all_needed) {
  std::vector<int> last_holder(experts, -1);
  for (int rank = 0; rank < std::ssize(placement); ++rank) {
    const std::string name = text("an expert in placement[", rank, "]");
    for (const int expert : placement[rank]) {
      require_range(name, expert, 0, experts - 1);
      if (std::exchange(last_holder[expert], rank) != rank) continue;
      throw ValueError(
          text("placement[", rank, "] lists expert ", expert, " twice, but may list it only once."));
    }
  }
  const auto left_out = std::ranges::find(last_holder, -1);
  if (!all_needed || left_out == last_holder.end()) return;
  throw ValueError(
      text("placement leaves out expert ", left_out - last_holder.begin(), ", but must list every expert."));
}

}  // namespace

Roster::Roster(int experts, int ranks, const std::optional<ExpertsByRank>& placement,
               std::vector<int> excluded)
    : experts_(experts),
      placement_(placement ? *placement : consecutive(experts, ranks)),
      excluded_(std::move(excluded)) {
  if (std::ssize(placement_) != ranks) {
    throw ValueError(text("placement has ", placement_.size(),
                          " lists of experts, but must have one for each of the ", ranks, " ranks."));
  }
  for (const int rank : excluded_) {
    if (!placement_[rank].empty())
      throw ValueError(
          text("placement[", rank, "] lists experts, but must be empty: that rank is excluded."));
  }
  seats_ = count_seats(placement_);
  check_experts(placement_, experts, excluded_.empty());
}

Roster Roster::without(std::vector<int> excluded) const {
  Roster fewer = *this;
  for (const int rank : excluded) fewer.placement_[rank].clear();
  fewer.excluded_ = std::move(excluded);
  return fewer;
}

Roster Roster::moved_to(const ExpertsByRank& placement) const {
  Roster moved(experts_, static_cast<int>(placement_.size()), placement, excluded_);
  if (moved.fits_seats_of(*this)) moved.seats_ = seats_;
  return moved;
}

bool Roster::fits_seats_of(const Roster& other) const {
  return std::ranges::equal(placement_, other.placement_, {}, std::ranges::size, std::ranges::size);
}

std::vector<std::byte> Roster::table() const {
  const auto ranks = static_cast<int>(placement_.size());
  if (seats_ == experts_ && placement_ == consecutive(experts_, ranks)) return {};
  const Placement shares(seats_, ranks);
  std::vector<std::vector<std::int16_t>> seats_of(experts_);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int seat = shares.first(rank); const int expert : placement_[rank])
      seats_of[expert].push_back(static_cast<std::int16_t>(seat++));
  }
  std::vector<Replicas> replicas;
  std::vector<std::int16_t> list;
  for (const std::vector<std::int16_t>& own : seats_of) {
    const auto count = static_cast<std::int16_t>(own.size());
    replicas.push_back({count == 0   ? kUnused
                        : count == 1 ? own[0]
                                     : static_cast<std::int16_t>(list.size()),
                        count});
    if (count > 1) list.insert(list.end(), own.begin(), own.end());
  }
  std::vector<std::byte> bytes;
  for (const auto part : {std::as_bytes(std::span(replicas)), std::as_bytes(std::span(list))})
    bytes.insert(bytes.end(), part.begin(), part.end());
  return bytes;
}

std::string Roster::digest() const {
  std::string written;
  for (const std::vector<int>& own : placement_) {
    for (const int expert : own) written += std::to_string(expert) + ",";
    written += ';';
  }
  return text("#", std::hex, std::hash<std::string>()(written));
}

}  // namespace tokenyard
