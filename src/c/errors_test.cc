#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <latch>

#include "c/testing.h"

namespace tokenyard::testing {
namespace {

class CErrors : public ::testing::Test {
 protected:
  void SetUp() override {
    ty_exchange_config config = small_config();
    config.warn = [](void* user, const char* message) { *static_cast<std::string*>(user) = message; };
    config.user = &warning;
    ASSERT_OK(ty_exchange_create(nullptr, &config, &exchange));
  }
  void TearDown() override { ty_exchange_destroy(exchange); }

  void expect_refused(const std::string& words, ty_status status = TY_VALUE_ERROR) {
    expect_error(trip.dispatch(exchange, &options, &context), status, words);
    trip.x = floats(trip.batch.values, kHidden);
    options = TY_DISPATCH_OPTIONS_INIT;
    context = TY_CONTEXT_INIT;
  }

  void expect_round_trip(const ty_dispatch_options* with = nullptr) {
    RoundTrip good(1);
    ASSERT_OK(good.dispatch(exchange, with));
    ASSERT_OK(good.combine(exchange));
    EXPECT_EQ(good.result, good.echoed());
    ASSERT_OK(ty_exchange_check(exchange, nullptr));
  }

  ty_exchange* exchange = nullptr;
  RoundTrip trip{0};
  ty_dispatch_options options = TY_DISPATCH_OPTIONS_INIT;
  ty_context context = TY_CONTEXT_INIT;
  std::string warning;
};

TEST_F(CErrors, NullsAreNamed) {
  const auto expect_named = [](ty_status status, const std::string& name) {
    expect_error(status, TY_VALUE_ERROR, name + " is null");
  };
  const ty_exchange_config config = small_config();
  ty_exchange* other = exchange;
  expect_named(ty_exchange_create(nullptr, nullptr, &other), "config");
  EXPECT_EQ(other, nullptr);
  expect_named(ty_exchange_create(nullptr, &config, nullptr), "exchange");
  expect_named(ty_exchange_get_attributes(exchange, nullptr), "attributes");
  expect_named(ty_exchange_check(nullptr, nullptr), "exchange");
  expect_named(ty_exchange_set_status(exchange, nullptr), "status");
  expect_named(ty_exchange_exclude(exchange, nullptr, 1, nullptr), "ranks");
  expect_named(ty_local_group(2, nullptr), "members");
  ty_rank_group_config storeless = TY_RANK_GROUP_CONFIG_INIT;
  storeless.num_ranks = 2;
  ty_rank_group* group = nullptr;
  expect_named(ty_rank_group_create(&storeless, &group), "config->set");
  expect_named(ty_rank_group_create(&storeless, nullptr), "group");

  const ty_tensor *x = &trip.x, *ids = &trip.ids, *out = &trip.out;
  expect_named(trip.dispatch(nullptr), "exchange");
  expect_named(ty_dispatch(exchange, nullptr, ids, nullptr, nullptr, nullptr, &trip.rows, &trip.route), "x");
  expect_named(ty_dispatch(exchange, x, nullptr, nullptr, nullptr, nullptr, &trip.rows, &trip.route),
               "topk_ids");
  expect_named(ty_dispatch(exchange, x, ids, nullptr, nullptr, nullptr, nullptr, &trip.route), "rows");
  expect_named(ty_dispatch(exchange, x, ids, nullptr, nullptr, nullptr, &trip.rows, nullptr), "route");
  expect_named(ty_start_dispatch(exchange, x, ids, nullptr, nullptr, nullptr, nullptr), "pending");
  expect_named(ty_finish_combine(nullptr, nullptr), "pending");
  expect_named(ty_combine(exchange, x, nullptr, nullptr, nullptr, out), "route");
  expect_named(ty_quantize(x, TY_FP8, nullptr, nullptr, nullptr), "rows");
  expect_named(ty_grouped_gemm(x, x, nullptr, nullptr, nullptr, out), "groups");
  const ty_expert_weights empty = TY_EXPERT_WEIGHTS_INIT;
  expect_named(ty_moe(exchange, x, ids, &trip.weights, &empty, nullptr, nullptr, out), "weights->gate_up");
  expect_named(ty_moe(exchange, x, ids, &trip.weights, nullptr, nullptr, nullptr, out), "weights");

  EXPECT_EQ(ty_rows_values(nullptr), nullptr);
  EXPECT_EQ(ty_rows_weights(nullptr), nullptr);
  EXPECT_EQ(ty_route_groups(nullptr), nullptr);
  EXPECT_EQ(ty_route_rows_needed(nullptr), nullptr);
  ty_exchange_destroy(nullptr);
  ty_pending_destroy(nullptr);
  expect_round_trip();
}

TEST_F(CErrors, BadFieldsAreNamedAndNothingIsSent) {
  trip.x.dtype = 256 + TY_FLOAT32;
  expect_refused("x->dtype is 258");
  trip.x.dtype = TY_INT32;
  expect_refused("x is int32", TY_TYPE_ERROR);
  trip.x.ndim = 4;
  expect_refused("x->ndim is 4");
  trip.x.shape[0] = -1;
  expect_refused("x->shape is -1");
  trip.x = TY_TENSOR_INIT(trip.x.data, TY_FLOAT32, TY_CPU, 3, 1 << 30, 1 << 30, 1 << 30);
  expect_refused("more elements than");
  trip.x.device = -2;
  expect_refused("x->device is -2");
  trip.x.data = nullptr;
  expect_refused("its address is null");
  trip.x.format = TY_FP8;
  expect_refused("x->scales is null");
  trip.x.scales = &trip.weights;
  expect_refused("x has scales");
  options.format = TY_INT4_G128 + 1;
  expect_refused("options->format is 11");
  options.max_tokens = kTokens - 1;
  expect_refused("max_tokens");
  context.sms = 0;
  expect_refused("context->sms is 0");
  trip.ids.format = TY_FP8;
  expect_refused("topk_ids has a format", TY_TYPE_ERROR);
  expect_round_trip();
}

TEST_F(CErrors, FailingAllocatorIsReported) {
  context.allocate = [](void*, std::size_t, std::int32_t, void*) -> void* { return nullptr; };
  expect_refused("context->allocate returned null", TY_OUT_OF_MEMORY);
  alignas(16) std::array<char, 16> arena{};
  context.user = &arena[8];
  context.allocate = [](void* user, std::size_t, std::int32_t, void*) { return user; };
  expect_refused("not aligned", TY_SYSTEM_ERROR);
  context.release = [](void*, void*, std::size_t, std::int32_t, void*) {};
  expect_refused("context->allocate must be too");
  expect_round_trip();
}

TEST_F(CErrors, ShorterStructGetsDefaultsAndIsNotWrittenPastItsSize) {
  options.capacity = 1;
  options.size = offsetof(ty_dispatch_options, capacity);
  expect_round_trip(&options);

  ty_exchange_attributes attributes = TY_EXCHANGE_ATTRIBUTES_INIT;
  attributes.size = offsetof(ty_exchange_attributes, window_bytes);
  attributes.window_bytes = -7;
  ASSERT_OK(ty_exchange_get_attributes(exchange, &attributes));
  EXPECT_EQ(attributes.num_local_experts, kExperts);
  EXPECT_EQ(attributes.size, offsetof(ty_exchange_attributes, window_bytes));
  EXPECT_EQ(attributes.window_bytes, -7);

  for (const std::size_t size : {0, 12, 1 << 20}) {
    options.size = size;
    expect_refused("options->size is " + std::to_string(size));
  }
}

template <class Known>
struct Newer {
  explicit Newer(const Known& initial) : known(initial) { known.size = sizeof(Newer); }
  Known known;
  std::int64_t added = 0;
};

TEST_F(CErrors, LongerStructIsTakenOnlyIfItsNewFieldsAreZero) {
  Newer newer(options);
  expect_round_trip(&newer.known);
  newer.added = std::int64_t{1} << 56;
  expect_error(trip.dispatch(exchange, &newer.known), TY_VALUE_ERROR, "Update the library");

  Newer<ty_exchange_attributes> attributes(TY_EXCHANGE_ATTRIBUTES_INIT);
  attributes.added = 1;
  ASSERT_OK(ty_exchange_get_attributes(exchange, &attributes.known));
  EXPECT_EQ(attributes.known.num_ranks, 1);
  EXPECT_EQ(attributes.added, 0);
}

TEST_F(CErrors, BadIdSetsTheStatusWarnsAndIsReturnedOnce) {
  std::int32_t found = 0;
  const ty_tensor status = TY_TENSOR_INIT(&found, TY_INT32, TY_CPU, 1, 1);
  ASSERT_OK(ty_exchange_set_status(exchange, &status));
  trip.batch.ids[0] = 99;
  ASSERT_OK(trip.dispatch(exchange));
  ASSERT_OK(trip.combine(exchange));
  EXPECT_TRUE(std::isnan(trip.result[0]));
  EXPECT_NE(found, 0);
  EXPECT_NE(warning.find("held 99"), std::string::npos) << warning;
  expect_error(ty_exchange_check(exchange, nullptr), TY_ROUTING_ERROR, "held 99");
  expect_round_trip();
}

TEST_F(CErrors, OverflowGivesTheRowsNeededToItsThreadAlone) {
  options.capacity = 1;
  ASSERT_OK(trip.dispatch(exchange, &options));
  expect_error(ty_exchange_check(exchange, nullptr), TY_CAPACITY_ERROR, "capacity was 1");
  ty_exchange_config dropping = small_config();
  dropping.on_overflow = TY_OVERFLOW_DROP;
  on_groups({nullptr}, dropping, [&](ty_exchange* other, int /*rank*/) {
    ASSERT_OK(RoundTrip(0).dispatch(other, &options));
    ASSERT_OK(ty_exchange_check(other, nullptr));
    EXPECT_STREQ(ty_last_error()->message, "");
    expect_error(ty_exchange_check(nullptr, nullptr), TY_VALUE_ERROR, "null");
  });
  EXPECT_EQ(ty_last_error()->rows_needed,
            std::ranges::count_if(trip.batch.ids, [](int id) { return id >= 0; }));
}

TEST_F(CErrors, DifferentCallsAreAMismatch) {
  on_groups(local_members(2), small_config(), [](ty_exchange* own, int rank) {
    ty_dispatch_options differing = TY_DISPATCH_OPTIONS_INIT;
    differing.format = rank == 0 ? TY_FP8 : TY_PLAIN;
    expect_error(RoundTrip(rank).dispatch(own, &differing), TY_MISMATCH_ERROR, "fp8");
  });
}

TEST_F(CErrors, SurvivorsNameTheSilentRankAndGoOnWithoutIt) {
  ty_exchange_config config = small_config();
  config.timeout = 2;
  std::latch finished(3);
  const auto survive = [](ty_exchange* own, int rank) {
    RoundTrip lost(rank), later(rank);
    expect_error(lost.dispatch(own), TY_PEER_TIMEOUT, "gave up on rank 2");
    const ty_error& error = *ty_last_error();
    EXPECT_EQ(std::vector(error.ranks, error.ranks + error.num_ranks), std::vector{2});
    EXPECT_EQ(attributes_of(own).num_excluded, 0);
    ASSERT_OK(ty_exchange_exclude(own, error.ranks, error.num_ranks, nullptr));
    ASSERT_EQ(attributes_of(own).num_excluded, 1);
    EXPECT_EQ(attributes_of(own).excluded[0], 2);
    ASSERT_OK(later.dispatch(own));
    ASSERT_OK(later.combine(own));
    EXPECT_EQ(later.result,
              later.batch.expected([](int expert, float value) { return expert < 4 ? value : 0; }));
  };
  on_groups(local_members(3), config, [&](ty_exchange* own, int rank) {
    if (rank != 2) survive(own, rank);
    finished.arrive_and_wait();
  });
}

TEST_F(CErrors, RecoveryKeepsASlowRank) {
  ty_exchange_config config = small_config();
  config.timeout = 1;
  std::latch blamed(1);
  on_groups(local_members(2), config, [&](ty_exchange* own, int rank) {
    RoundTrip lost(rank), later(rank);
    if (rank == 0) {
      expect_error(lost.dispatch(own), TY_PEER_TIMEOUT, "gave up on rank 1");
      blamed.count_down();
    }
    blamed.wait();
    expect_error(ty_exchange_recover(own, 0, nullptr), TY_VALUE_ERROR, "timeout is 0");
    ASSERT_OK(ty_exchange_recover(own, rank == 0 ? 30 : TY_AUTO, nullptr));
    EXPECT_EQ(attributes_of(own).num_excluded, 0);
    ASSERT_OK(later.dispatch(own));
    ASSERT_OK(later.combine(own));
    EXPECT_EQ(later.result, later.echoed());
  });
}

TEST_F(CErrors, OneRanksBadConfigReachesItsPeer) {
  const std::vector<ty_rank_group*> groups = local_members(2);
  const auto create = [&](int rank) {
    ty_exchange_config config = small_config();
    if (rank == 1) config.on_overflow = 7;
    ty_exchange* made = nullptr;
    expect_error(ty_exchange_create(groups[rank], &config, &made), TY_VALUE_ERROR,
                 "config->on_overflow is 7");
    ty_rank_group_destroy(groups[rank]);
  };
  auto peer = std::async(std::launch::async, create, 1);
  create(0);
  peer.get();
}

TEST_F(CErrors, StoreThatWaitsForAKeyIsRefused) {
  static std::latch refused(1);
  ty_rank_group_config waiting = TY_RANK_GROUP_CONFIG_INIT;
  waiting.num_ranks = 2;
  waiting.set = [](void*, const char*, const void*, std::size_t) { return 0; };
  waiting.get = [](void*, const char*, void*, std::size_t, std::int64_t*) { return refused.wait(), 0; };
  ty_rank_group* group = nullptr;
  ASSERT_OK(ty_rank_group_create(&waiting, &group));
  ty_exchange_config config = small_config();
  config.timeout = 0.1;
  ty_exchange* other = nullptr;
  expect_error(ty_exchange_create(group, &config, &other), TY_SYSTEM_ERROR, "a key that nobody has set");
  refused.count_down();
  ty_rank_group_destroy(group);
}

TEST_F(CErrors, FailingStoreIsASystemError) {
  ty_rank_group_config broken = TY_RANK_GROUP_CONFIG_INIT;
  broken.num_ranks = 2;
  broken.set = [](void*, const char*, const void*, std::size_t) { return 111; };
  broken.get = [](void*, const char*, void*, std::size_t, std::int64_t*) { return 111; };
  ty_rank_group* group = nullptr;
  ASSERT_OK(ty_rank_group_create(&broken, &group));
  const ty_exchange_config config = small_config();
  ty_exchange* other = nullptr;
  expect_error(ty_exchange_create(group, &config, &other), TY_SYSTEM_ERROR, "returned 111");
  ty_rank_group_destroy(group);
}

}  // namespace
}  // namespace tokenyard::testing
