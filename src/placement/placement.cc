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
  const ExpertPartition shares(experts, ranks);
  ExpertsByRank by_rank(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    by_rank[rank].resize(shares.count(rank));
    std::iota(by_rank[rank].begin(), by_rank[rank].end(), shares.first(rank));
  }
  return by_rank;
}

// Physical experts are divided evenly. So unless the ranks' lists have the lengths of an even split, each
// rank is given as many numbers as the longest list needs.
int count_physical_experts(const ExpertsByRank& by_rank) {
  const std::int64_t ranks = std::ssize(by_rank);
  std::int64_t listed = 0, most = 0;
  for (const std::vector<int>& own : by_rank) {
    listed += std::ssize(own);
    most = std::max(most, std::ssize(own));
  }
  bool even = true;
  for (int rank = 0; rank < ranks; ++rank)
    even = even && std::ssize(by_rank[rank]) == (listed + ranks - 1 - rank) / ranks;
  const std::int64_t physical_experts = even ? listed : most * ranks;
  require_range(even ? "the number of entries in placement" : "ranks × the longest list in placement",
                physical_experts, 1, kMaxExperts);
  return static_cast<int>(physical_experts);
}

void check_experts(const ExpertsByRank& by_rank, int experts, bool all_needed) {
  std::vector<int> last_holder(experts, -1);
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    const std::string name = text("an expert in placement[", rank, "]");
    for (const int expert : by_rank[rank]) {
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

Placement::Placement(int experts, int ranks, const std::optional<ExpertsByRank>& by_rank,
                     std::vector<int> excluded)
    : experts_(experts),
      by_rank_(by_rank ? *by_rank : consecutive(experts, ranks)),
      excluded_(std::move(excluded)) {
  if (std::ssize(by_rank_) != ranks) {
    throw ValueError(text("placement has ", by_rank_.size(),
                          " lists of experts, but must have one for each of the ", ranks, " ranks."));
  }
  for (const int rank : excluded_) {
    if (!by_rank_[rank].empty())
      throw ValueError(
          text("placement[", rank, "] lists experts, but must be empty: that rank is excluded."));
  }
  physical_experts_ = count_physical_experts(by_rank_);
  check_experts(by_rank_, experts, excluded_.empty());
}

Placement Placement::without(std::vector<int> excluded) const {
  Placement fewer = *this;
  for (const int rank : excluded) fewer.by_rank_[rank].clear();
  fewer.excluded_ = std::move(excluded);
  return fewer;
}

Placement Placement::moved_to(const ExpertsByRank& by_rank) const {
  Placement moved(experts_, static_cast<int>(by_rank_.size()), by_rank, excluded_);
  if (moved.same_group_counts(*this)) moved.physical_experts_ = physical_experts_;
  return moved;
}

bool Placement::same_group_counts(const Placement& other) const {
  return std::ranges::equal(by_rank_, other.by_rank_, {}, std::ranges::size, std::ranges::size);
}

std::vector<std::byte> Placement::table() const {
  const auto ranks = static_cast<int>(by_rank_.size());
  if (physical_experts_ == experts_ && by_rank_ == consecutive(experts_, ranks)) return {};
  const ExpertPartition shares(physical_experts_, ranks);
  std::vector<std::vector<std::int16_t>> replicas_of(experts_);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int physical = shares.first(rank); const int expert : by_rank_[rank])
      replicas_of[expert].push_back(static_cast<std::int16_t>(physical++));
  }
  std::vector<Replicas> replicas;
  std::vector<std::int16_t> list;
  for (const std::vector<std::int16_t>& own : replicas_of) {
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

std::string Placement::digest() const {
  std::string written;
  for (const std::vector<int>& own : by_rank_) {
    for (const int expert : own) written += std::to_string(expert) + ",";
    written += ';';
  }
  return text("#", std::hex, std::hash<std::string>()(written));
}

}  // namespace tokenyard
