// The protocol under stress. These tests are what ThreadSanitizer and AddressSanitizer watch.
#include "tokenyard/exchange.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <thread>

#include "exchange/api/testing.h"
#include "exchange/membership/setup.h"
#include "exchange/protocol/sequencing.h"
#include "tokenyard/errors.h"

namespace tokenyard::testing {
namespace {

const ExchangeConfig& small() {
  static const ExchangeConfig config{
      .num_experts = 7, .top_k = 3, .hidden = 21, .max_tokens = 70, .timeout = 30};
  return config;
}

float echo(int /*expert*/, float value) { return value; }

void stress(const RankGroup& member, bool invariant) {
  ExchangeConfig config = small();
  config.invariant = invariant;
  Exchange exchange(member, config);
  std::mt19937 shared(1);
  std::mt19937 own(member.rank);
  std::vector<std::pair<Batch, Dispatched>> pending;
  for (int call = 0; call < 400; ++call) {
    if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 500));
    if (pending.empty() || shared() % 2 == 0) {
      Batch batch(config, static_cast<std::int64_t>(own() % 3 == 0 ? own() % 2 : own() % 71), own);
      Dispatched got =
          exchange.dispatch(batch.x(), batch.topk_ids(), batch.topk_weights(), {.align = 1 + call % 4});
      pending.emplace_back(std::move(batch), std::move(got));
      continue;
    }
    std::swap(pending[shared() % pending.size()], pending.back());
    auto& [batch, got] = pending.back();
    if (shared() % 4 == 0) got = exchange.dispatch(batch.x(), got.route, batch.topk_weights());
    EXPECT_EQ(values_of(exchange.combine(got.rows.data, got.route, {.weights = got.weights})),
              batch.expected(echo));
    pending.pop_back();
  }
  exchange.check();
}

TEST(Exchange, CallsInAnyOrderWithRandomDelaysAreExact) {
  for (const int size : {1, 2, 5, 9}) {
    for (const bool invariant : {false, true})
      on_threads(size, [=](const RankGroup& member) { stress(member, invariant); });
  }
}

TEST(Exchange, CallsAcrossHostsAreExact) {
  for (const bool invariant : {false, true})
    on_members(local_hosts({"a", "b", "a", "c", "a", "b"}),
               [=](const RankGroup& member) { stress(member, invariant); });
}

// Rows of 256 KiB, so that a chunk has 32 of them.
TEST(Exchange, ChunksAcrossHostsAreExact) {
  on_members(local_hosts({"a", "b", "a"}), [](const RankGroup& member) {
    const ExchangeConfig config{.num_experts = 3, .top_k = 2, .hidden = 65536, .max_tokens = 70};
    Exchange exchange(member, config);
    std::mt19937 random(member.rank);
    Batch batch(config, 70 - 30 * member.rank, random);
    const Dispatched got = exchange.dispatch(batch.x(), batch.topk_ids(), batch.topk_weights());
    EXPECT_TRUE(values_of(exchange.combine(got.rows.data, got.route, {.weights = got.weights})) ==
                batch.expected(echo));
  });
}

// Each rank finishes its calls in an order of its own, and each round uses another format.
void overlap(const RankGroup& member) {
  ExchangeConfig config = small();
  config.hidden = 140;
  config.in_flight = 3;
  Exchange exchange(member, config);
  std::mt19937 own(member.rank);
  constexpr std::array kRowFormats{Format::kFp8, Format::kFp8Row, Format::kMxfp8, Format::kMxfp4,
                                   Format::kNvfp4};
  constexpr std::array kSumFormats{Format::kPlain, Format::kFp8, Format::kLogfmt};
  for (int round = 0; round < 36; ++round) {
    std::vector<Batch> batches;
    std::vector<Pending<Dispatched>> dispatches;
    for (int i = 0; i < 3; ++i) {
      Batch& batch = batches.emplace_back(config, static_cast<std::int64_t>(own() % 20), own);
      const DispatchOptions options{.format = i == 2 ? kRowFormats[round % 5] : Format::kPlain};
      dispatches.push_back(
          exchange.start_dispatch(batch.x(), batch.topk_ids(), batch.topk_weights(), options));
    }
    std::array order{0, 1, 2};
    std::shuffle(order.begin(), order.end(), own);
    std::array<Dispatched, 3> got;
    for (const int i : order) got[i] = dispatches[i].finish();

    std::vector<Pending<Tensor>> combines;
    for (const Dispatched& plain : {got[0], got[1]}) {
      combines.push_back(exchange.start_combine(
          plain.rows.data, plain.route, {.weights = plain.weights, .format = kSumFormats[round % 3]}));
    }
    for (const int i : order) {
      if (i == 2) continue;
      const auto out = values_of(combines[i].finish());
      const auto right = batches[i].expected(echo);
      for (std::size_t j = 0; j < out.size(); ++j)
        EXPECT_NEAR(out[j], right[j], round % 3 == 0 ? 0 : std::abs(right[j]) / 15);
    }
  }
}

TEST(Exchange, PendingCallsFinishInAnyOrder) { on_threads(5, overlap); }
TEST(Exchange, PendingCallsAcrossHostsFinishInAnyOrder) {
  on_members(local_hosts({"a", "b", "c", "d"}), overlap);
}

TEST(Exchange, OverflowWritesNothingPastTheCapacity) {
  on_threads(3, [](const RankGroup& member) {
    Exchange exchange(member, small());
    std::mt19937 random(member.rank);
    Batch batch(small(), 70, random);
    for (const int capacity : {0, 1, 13, 64}) {
      const Dispatched got = exchange.dispatch(batch.x(), batch.topk_ids(), batch.topk_weights(),
                                               {.align = 8, .capacity = capacity});
      EXPECT_THROW(exchange.check(), CapacityError);
      const auto out = values_of(exchange.combine(got.rows.data, got.route, {.weights = got.weights}));
      const auto right = batch.expected(echo);
      for (std::size_t i = 0; i < out.size(); ++i) EXPECT_TRUE(out[i] == right[i] || std::isnan(out[i]));
      EXPECT_THROW(exchange.check(), CapacityError) << "for the tokens that its peers had no room for";
    }
  });
}

// Rank 3 dies while it announces a dispatch. Ranks 0 and 2 have heard it and go on to combine, where they
// miss rank 1 as well, which is only waiting. Rank 0 has the shortest patience.
TEST(Exchange, RankThatIsItselfWaitingIsNotBlamed) {
  on_threads(4, [](const RankGroup& member) {
    ExchangeConfig config = small();
    config.timeout = member.rank == 0 ? 1 : 5;
    if (member.rank == 3) {
      const Connection connection = set_up(member, config, {}).connection;
      make_steps(config.device, {}, config.interrupt)
          ->open(connection.at,
                 {kOutbox, SignatureFields{CallKind::kDispatch, Format::kPlain, DType::kFloat32}.pack()});
      return announce(connection.at, kOutbox, Flag::kSent, 0, 2);
    }
    Exchange exchange(member, config);
    std::mt19937 random(member.rank);
    Batch batch(config, 5, random);
    try {
      const Dispatched got = exchange.dispatch(batch.x(), batch.topk_ids(), std::nullopt);
      exchange.combine(got.rows.data, got.route);
      ADD_FAILURE() << "rank " << member.rank << " did not time out";
    } catch (const PeerTimeout& error) {
      EXPECT_EQ(error.ranks, std::vector{3}) << error.what();
    }
  });
}

}  // namespace
}  // namespace tokenyard::testing
