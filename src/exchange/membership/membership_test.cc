// Excluding and rebalancing, for the sanitizers to watch.
#include <gtest/gtest.h>

#include <algorithm>
#include <latch>

#include "exchange/api/testing.h"
#include "tokenyard/errors.h"

namespace tokenyard::testing {
namespace {

ExchangeConfig replicated() {
  return {.num_experts = 5,
          .top_k = 2,
          .hidden = 9,
          .max_tokens = 40,
          .timeout = 1,
          .placement = {{{0, 1}, {2, 3, 0}, {}, {4, 3}}}};
}

// Each expert multiplies by one more than its id. Those that no rank holds give nothing.
void expect_exact_round(Exchange& exchange, std::mt19937& random) {
  Batch batch(exchange.config(), 40, random);
  const Dispatched got = exchange.dispatch(batch.x(), batch.topk_ids(), batch.topk_weights());
  for (int group = 0; const int expert : exchange.local_experts()) {
    auto* weights = got.weights.value_or(Tensor{}).as<float>() + got.route.groups.starts.as<int>()[group];
    std::for_each_n(weights, got.route.groups.counts.as<int>()[group++],
                    [&](float& weight) { weight *= static_cast<float>(expert + 1); });
  }
  const auto found = values_of(exchange.combine(got.rows.data, got.route, {.weights = got.weights}));
  EXPECT_EQ(found, batch.expected([&](int expert, float value) {
    const auto holds = [&](const std::vector<int>& own) { return std::ranges::count(own, expert) > 0; };
    return std::ranges::any_of(exchange.placement(), holds) ? value * static_cast<float>(expert + 1) : 0;
  }));
}

void lose_rank_1_and_rebalance(const std::vector<RankGroup>& members) {
  std::latch excluded(3);
  on_members(members, [&](const RankGroup& member) {
    Exchange exchange(member, replicated());
    std::mt19937 random(member.rank);
    expect_exact_round(exchange, random);
    if (member.rank == 1) excluded.wait();
    try {
      for (;;) expect_exact_round(exchange, random);
    } catch (const PeerTimeout& error) {
      EXPECT_EQ(error.ranks, std::vector{1}) << error.what();
    }
    if (member.rank == 1) {
      EXPECT_THROW(exchange.exclude({0}), PeerTimeout);
      return;
    }
    exchange.exclude({1});
    excluded.count_down();
    for (const ExpertsByRank& next :
         {ExpertsByRank{{4, 2}, {}, {}, {0, 1}}, ExpertsByRank{{0}, {}, {1, 2, 3, 4}, {4}}}) {
      for (int round = 0; round < 20; ++round) expect_exact_round(exchange, random);
      exchange.rebalance(next);
    }
    expect_exact_round(exchange, random);
  });
}

void keep_slow_rank_1(const std::vector<RankGroup>& members) {
  std::latch blamed(3);
  on_members(members, [&](const RankGroup& member) {
    Exchange first(member, replicated()), second(member, replicated());
    std::mt19937 random(member.rank);
    if (member.rank == 1) blamed.wait();
    EXPECT_THROW(expect_exact_round(first, random), PeerTimeout);
    if (member.rank != 1) blamed.count_down();
    auto other_thread = std::async(std::launch::async, [&] { return second.recover(30); });
    EXPECT_TRUE(first.recover(30).empty());
    EXPECT_TRUE(other_thread.get().empty());
    expect_exact_round(first, random);
    expect_exact_round(second, random);
  });
}

TEST(Membership, SlowRankIsKept) { keep_slow_rank_1(local_group(4)); }
TEST(Membership, SlowRankIsKeptAcrossHosts) { keep_slow_rank_1(local_hosts({"a", "b", "a", "b"})); }
TEST(Membership, SurvivorsGoOnWhileTheLostRankWakes) { lose_rank_1_and_rebalance(local_group(4)); }
TEST(Membership, SurvivorsGoOnAcrossHosts) { lose_rank_1_and_rebalance(local_hosts({"a", "b", "a", "b"})); }

}  // namespace
}  // namespace tokenyard::testing
