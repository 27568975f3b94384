#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <map>
#include <mutex>
#include <span>

#include "c/testing.h"

namespace tokenyard::testing {
namespace {

// Expert e has diagonal matrices: 1 for the gate, 2 for the up projection and e + 1 for the down one.
struct Diagonals {
  explicit Diagonals(std::span<const std::int32_t> ids) {
    const std::array<ty_tensor*, 3> views{&gate, &up, &down};
    for (int part = 0; part < 3; ++part) {
      values[part].resize(ids.size() * kHidden * kHidden);
      for (std::size_t row = 0; row < ids.size() * kHidden; ++row)
        values[part][row * kHidden + row % kHidden] =
            static_cast<float>(1 + (part < 2 ? part : ids[row / kHidden]));
      *views[part] =
          TY_TENSOR_INIT(values[part].data(), TY_FLOAT32, TY_CPU, 3, std::ssize(ids), kHidden, kHidden);
    }
    relu.gate_up = &gate;
    relu.down = &down;
    relu.activation = TY_RELU;
  }
  explicit Diagonals(const ty_exchange_attributes& own)
      : Diagonals(std::span(own.local_experts, own.num_local_experts)) {}

  static float of(int expert, float value) { return static_cast<float>(expert + 1) * std::max(value, 0.0F); }

  std::array<std::vector<float>, 3> values;
  ty_tensor gate{}, up{}, down{};
  ty_expert_weights relu = TY_EXPERT_WEIGHTS_INIT;
};

constexpr std::array<std::int32_t, kExperts> kAll{0, 1, 2, 3, 4};

void run_layer_both_ways(ty_exchange* exchange, int rank) {
  const Diagonals experts(attributes_of(exchange));
  RoundTrip whole(rank);
  ASSERT_OK(
      ty_moe(exchange, &whole.x, &whole.ids, &whole.weights, &experts.relu, nullptr, nullptr, &whole.out));
  EXPECT_EQ(whole.result, whole.batch.expected(Diagonals::of));

  RoundTrip steps(rank);
  ASSERT_OK(steps.dispatch(exchange));
  const ty_tensor* rows = ty_rows_values(steps.rows);
  ty_experts_options options = TY_EXPERTS_OPTIONS_INIT;
  options.weights = ty_rows_weights(steps.rows);
  ASSERT_OK(ty_experts(rows, &experts.relu, ty_route_groups(steps.route), &options, nullptr, rows));
  ASSERT_OK(ty_combine(exchange, rows, steps.route, nullptr, nullptr, &steps.out));
  EXPECT_EQ(steps.result, whole.result);
  ASSERT_OK(ty_exchange_check(exchange, nullptr));
}

TEST(CResults, LayerIsExactOnOneRankAndOnThreads) {
  on_groups({nullptr}, small_config(), run_layer_both_ways);
  on_groups(local_members(3), small_config(), run_layer_both_ways);
}

TEST(CResults, PlacementGivesEachRankItsList) {
  const std::vector<std::int32_t> placement{4, 0, 1, 3, 2, 4}, counts{2, 4};
  ty_exchange_config config = small_config();
  config.placement = placement.data();
  config.placement_counts = counts.data();
  on_groups(local_members(2), config, [&](ty_exchange* exchange, int rank) {
    const ty_exchange_attributes own = attributes_of(exchange);
    EXPECT_EQ(own.num_ranks, 2);
    EXPECT_GT(own.window_bytes, 0);
    EXPECT_TRUE(std::ranges::equal(std::span(own.local_experts, own.num_local_experts),
                                   std::span(placement).subspan(rank == 0 ? 0 : 2, counts[rank])));
    run_layer_both_ways(exchange, rank);
  });
}

struct MapStore {
  static int set(void* user, const char* key, const void* value, std::size_t bytes) {
    auto& store = *static_cast<MapStore*>(user);
    const std::scoped_lock lock(store.mutex);
    store.values[key].assign(static_cast<const char*>(value), bytes);
    return 0;
  }

  static int get(void* user, const char* key, void* value, std::size_t room, std::int64_t* bytes) {
    auto& store = *static_cast<MapStore*>(user);
    const std::scoped_lock lock(store.mutex);
    const auto found = store.values.find(key);
    *bytes = found == store.values.end() ? -1 : std::ssize(found->second);
    if (*bytes > static_cast<std::int64_t>(room)) {
      store.lacked_room = true;
    } else if (*bytes > 0) {
      found->second.copy(static_cast<char*>(value), room);
    }
    return 0;
  }

  std::mutex mutex;
  std::map<std::string, std::string> values;
  bool lacked_room = false;
};

TEST(CResults, RanksMeetThroughTheCallersStore) {
  MapStore store;
  ty_rank_group_config config = TY_RANK_GROUP_CONFIG_INIT;
  config.num_ranks = 2;
  config.set = MapStore::set;
  config.get = MapStore::get;
  config.user = &store;
  std::vector<ty_rank_group*> groups(2);
  for (config.rank = 0; config.rank < 2; ++config.rank)
    ASSERT_OK(ty_rank_group_create(&config, &groups[config.rank]));
  on_groups(groups, small_config(), run_layer_both_ways);
  EXPECT_TRUE(store.lacked_room);
}

TEST(CResults, HalvesFinishInAnyOrder) {
  ty_exchange_config config = small_config();
  config.in_flight = 2;
  on_groups(local_members(2), config, [](ty_exchange* exchange, int rank) {
    std::array<RoundTrip, 2> trips{RoundTrip(rank), RoundTrip(rank + 2)};
    std::array<ty_pending*, 2> dispatches{}, combines{};
    for (const int i : {0, 1})
      ASSERT_OK(ty_start_dispatch(exchange, &trips[i].x, &trips[i].ids, &trips[i].weights, nullptr, nullptr,
                                  &dispatches[i]));
    expect_error(ty_finish_combine(dispatches[0], nullptr), TY_VALUE_ERROR,
                 "must come from ty_start_combine");
    for (const int i : {1, 0}) {
      RoundTrip& trip = trips[i];
      ASSERT_OK(ty_finish_dispatch(dispatches[i], nullptr, &trip.rows, &trip.route));
      const ty_combine_options options = trip.weighted();
      ASSERT_OK(ty_start_combine(exchange, ty_rows_values(trip.rows), trip.route, &options, nullptr,
                                 &trip.out, &combines[i]));
      ty_rows_destroy(std::exchange(trip.rows, nullptr));
      ty_route_destroy(std::exchange(trip.route, nullptr));
    }
    for (const int i : {0, 1}) {
      ASSERT_OK(ty_finish_combine(combines[i], nullptr));
      EXPECT_EQ(trips[i].result, trips[i].echoed());
      expect_error(ty_finish_combine(combines[i], nullptr), TY_VALUE_ERROR, "already finished");
      ty_pending_destroy(dispatches[i]);
      ty_pending_destroy(combines[i]);
    }
  });
}

TEST(CResults, StridedValuesFollowAnEarlierRoute) {
  on_groups(local_members(2), small_config(), [](ty_exchange* exchange, int rank) {
    RoundTrip first(rank), again(rank);
    ty_dispatch_options options = TY_DISPATCH_OPTIONS_INIT;
    options.align = 16;
    options.capacity = 64;
    ASSERT_OK(first.dispatch(exchange, &options));
    EXPECT_EQ(ty_rows_values(first.rows)->shape[0], 64);
    EXPECT_EQ(static_cast<const std::int32_t*>(ty_route_groups(first.route)->starts->data)[1], 16);

    std::vector<float> columns(again.batch.values.size());
    for (std::size_t i = 0; i < columns.size(); ++i)
      columns[i % kHidden * kTokens + i / kHidden] = again.batch.values[i] *= 3;
    const std::array<std::int64_t, 2> strides{1, kTokens};
    again.x.data = columns.data();
    again.x.strides = strides.data();
    options = TY_DISPATCH_OPTIONS_INIT;
    options.route = first.route;
    expect_error(again.dispatch(exchange, &options), TY_VALUE_ERROR, "topk_ids must be null");
    ASSERT_OK(ty_dispatch(exchange, &again.x, nullptr, &again.weights, &options, nullptr, &again.rows,
                          &again.route));
    ASSERT_OK(again.combine(exchange));
    EXPECT_EQ(again.result, again.echoed());
  });
}

TEST(CResults, CombineStartsFromItsBiases) {
  on_groups({nullptr}, small_config(), [](ty_exchange* exchange, int /*rank*/) {
    RoundTrip trip(0);
    ASSERT_OK(trip.dispatch(exchange));
    std::ranges::fill(trip.result, 7);
    ty_combine_options options = trip.weighted();
    options.bias = &trip.x;
    options.second_bias = &trip.out;
    ASSERT_OK(ty_combine(exchange, ty_rows_values(trip.rows), trip.route, &options, nullptr, &trip.out));
    std::vector<float> expected = trip.echoed();
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += trip.batch.values[i] + 7;
    EXPECT_EQ(trip.result, expected);
  });
}

TEST(CResults, GatedExpertsTakeTheirParametersAndBiases) {
  const Diagonals diagonals(kAll);
  std::vector<float> halves(std::size_t{kExperts} * 2 * kHidden, 0.5F), threes(halves.size() / 2, 3);
  const ty_tensor gate_up_bias = floats(halves, 2 * kHidden), down_bias = floats(threes, kHidden);
  ty_expert_weights experts = diagonals.relu;
  experts.up = &diagonals.up;
  experts.gate_up_bias = &gate_up_bias;
  experts.down_bias = &down_bias;
  experts.activation = TY_SWIGLU;
  experts.alpha = 1.5;
  experts.limit = 3;
  experts.up_offset = 1;
  RoundTrip trip(0);
  ASSERT_OK(ty_moe(nullptr, &trip.x, &trip.ids, &trip.weights, &experts, nullptr, nullptr, &trip.out));
  const std::vector<float> expected = trip.batch.expected([](int expert, float value) {
    const float gate = std::min(value + 0.5F, 3.0F), up = std::clamp(2 * value + 0.5F, -3.0F, 3.0F) + 1;
    return static_cast<float>(expert + 1) * gate / (1 + std::exp(-1.5F * gate)) * up + 3;
  });
  for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(trip.result[i], expected[i], 1e-3);
}

TEST(CResults, LayerStartsFromItsBiasAndItsSharedExpert) {
  const Diagonals routed(kAll), shared{std::span(kAll).subspan(3, 1)};
  RoundTrip trip(0);
  ty_moe_options options = TY_MOE_OPTIONS_INIT;
  options.bias = &trip.x;
  options.shared = &shared.relu;
  ASSERT_OK(ty_moe(nullptr, &trip.x, &trip.ids, &trip.weights, &routed.relu, &options, nullptr, &trip.out));
  std::vector<float> expected = trip.batch.expected(Diagonals::of);
  for (std::size_t i = 0; i < expected.size(); ++i)
    expected[i] += trip.batch.values[i] + Diagonals::of(3, trip.batch.values[i]);
  EXPECT_EQ(trip.result, expected);
}

TEST(CResults, RouterChoosesWithinTheBestGroup) {
  std::vector<float> values{9, -9, -9, 0, 0, -9}, steering{0, 0, 0, 0.1F, 0.2F, 0};
  const ty_tensor logits = floats(values, 6),
                  bias = TY_TENSOR_INIT(steering.data(), TY_FLOAT32, TY_CPU, 1, 6);
  ty_router_options options = TY_ROUTER_OPTIONS_INIT;
  options.scoring = TY_SIGMOID;
  options.bias = &bias;
  options.groups = 2;
  options.top_groups = 1;
  options.scale = 4;
  ty_rows* choices = nullptr;
  ASSERT_OK(ty_choose_experts(&logits, 2, &options, nullptr, &choices));
  const auto* ids = static_cast<const std::int32_t*>(ty_rows_values(choices)->data);
  const auto* weights = static_cast<const float*>(ty_rows_weights(choices)->data);
  EXPECT_EQ(std::vector(ids, ids + 2), (std::vector{4, 3}));
  EXPECT_EQ(std::vector(weights, weights + 2), (std::vector{2.0F, 2.0F}));
  ty_rows_destroy(choices);
}

// The 16 integers from -3 are their own levels, with a scale of 1 and a zero point of 3.
TEST(CResults, Int4WeightsCarryTheirZeroPoints) {
  std::vector<float> values(kHidden), ones(kHidden, 1), product(1);
  for (int i = 0; i < kHidden; ++i) values[i] = static_cast<float>(i % 16 - 3);
  const ty_tensor matrix = floats(values, kHidden), rows = floats(ones, kHidden), out = floats(product, 1);
  ty_quantize_options options = TY_QUANTIZE_OPTIONS_INIT;
  options.zero_points = 1;
  ty_rows* quantised = nullptr;
  ASSERT_OK(ty_quantize(&matrix, TY_INT4_G32, &options, nullptr, &quantised));
  const ty_tensor& flat = *ty_rows_values(quantised);
  const ty_tensor scales = TY_TENSOR_INIT(flat.scales->data, TY_BFLOAT16, TY_CPU, 3, 1, 1, 1);
  const ty_tensor zero_points = TY_TENSOR_INIT(flat.zero_points->data, TY_UINT8, TY_CPU, 3, 1, 1, 1);
  ty_tensor w = TY_TENSOR_INIT(flat.data, TY_UINT8, TY_CPU, 3, 1, 1, kHidden / 2);
  w.format = flat.format;
  w.scales = &scales;
  w.zero_points = &zero_points;
  std::int32_t start = 0, count = 1;
  const ty_tensor starts = TY_TENSOR_INIT(&start, TY_INT32, TY_CPU, 1, 1);
  const ty_tensor counts = TY_TENSOR_INIT(&count, TY_INT32, TY_CPU, 1, 1);
  const ty_groups groups{sizeof(ty_groups), &starts, &counts, 0};
  ASSERT_OK(ty_grouped_gemm(&rows, &w, &groups, nullptr, nullptr, &out));
  EXPECT_EQ(product[0], 144);

  // A struct that ends before the field has none, so each is 8.
  w.size = offsetof(ty_tensor, zero_points);
  ASSERT_OK(ty_grouped_gemm(&rows, &w, &groups, nullptr, nullptr, &out));
  EXPECT_EQ(product[0], 144 - 5 * kHidden);
  EXPECT_EQ(flat.size, sizeof(ty_tensor));
  EXPECT_EQ(flat.scales->size, w.size);
  ty_rows_destroy(quantised);
}

// These formats hold the small integers exactly, if their scales are powers of two.
TEST(CResults, QuantisedRowsMeetQuantisedWeights) {
  Diagonals diagonals(kAll);
  const ty_tensor matrix = floats(diagonals.values[1], kHidden);
  ty_rows* quantised = nullptr;
  ASSERT_OK(ty_quantize(&matrix, TY_MXFP4, nullptr, nullptr, &quantised));
  const ty_tensor& flat = *ty_rows_values(quantised);
  const ty_tensor scales = TY_TENSOR_INIT(flat.scales->data, TY_UINT8, TY_CPU, 3, kExperts, kHidden, 1);
  ty_tensor twos = TY_TENSOR_INIT(flat.data, TY_UINT8, TY_CPU, 3, kExperts, kHidden, kHidden / 2);
  twos.format = flat.format;
  twos.scales = &scales;

  on_groups({nullptr}, small_config(), [&](ty_exchange* exchange, int /*rank*/) {
    RoundTrip trip(0);
    ty_dispatch_options fp8 = TY_DISPATCH_OPTIONS_INIT;
    fp8.format = TY_FP8;
    fp8.round_scale = 1;
    ASSERT_OK(trip.dispatch(exchange, &fp8));
    const ty_tensor* rows = ty_rows_values(trip.rows);
    EXPECT_EQ(rows->format, TY_FP8);
    std::vector<float> products(rows->shape[0] * kHidden), ones(std::size_t{kExperts} * kHidden, 1);
    const ty_tensor y = floats(products, kHidden), bias = floats(ones, kHidden);
    ty_gemm_options biased = TY_GEMM_OPTIONS_INIT;
    biased.bias = &bias;
    ASSERT_OK(ty_grouped_gemm(rows, &twos, ty_route_groups(trip.route), &biased, nullptr, &y));
    const ty_combine_options weighted = trip.weighted();
    ASSERT_OK(ty_combine(exchange, &y, trip.route, &weighted, nullptr, &trip.out));
    EXPECT_EQ(trip.result, trip.batch.expected([](int /*expert*/, float value) { return 2 * value + 1; }));
  });

  ty_expert_weights experts = diagonals.relu;
  experts.gate_up = &twos;
  RoundTrip trip(1);
  ASSERT_OK(ty_moe(nullptr, &trip.x, &trip.ids, &trip.weights, &experts, nullptr, nullptr, &trip.out));
  EXPECT_EQ(trip.result,
            trip.batch.expected([](int expert, float value) { return Diagonals::of(expert, 2 * value); }));
  ty_rows_destroy(quantised);
}

TEST(CResults, HandlesKeepTheCallersMemoryUntilTheyAreDestroyed) {
  using Live = std::map<void*, std::size_t>;
  Live live;
  ty_context context = TY_CONTEXT_INIT;
  context.user = context.stream = &live;
  context.allocate = [](void* user, std::size_t bytes, std::int32_t device, void* stream) {
    EXPECT_EQ(device, TY_CPU);
    EXPECT_EQ(stream, user);
    return static_cast<Live*>(user)->emplace(std::malloc(bytes), bytes).first->first;
  };
  context.release = [](void* user, void* data, std::size_t bytes, std::int32_t /*device*/, void* /*stream*/) {
    EXPECT_EQ(static_cast<Live*>(user)->extract(data).mapped(), bytes);
    std::free(data);
  };
  RoundTrip trip(0), unfinished(1);
  ty_pending* pending = nullptr;
  on_groups({nullptr}, small_config(), [&](ty_exchange* exchange, int /*rank*/) {
    ASSERT_OK(trip.dispatch(exchange, nullptr, &context));
    ASSERT_OK(ty_start_dispatch(exchange, &trip.x, &trip.ids, nullptr, nullptr, &context, &pending));
  });
  expect_error(ty_finish_dispatch(pending, nullptr, &unfinished.rows, &unfinished.route), TY_VALUE_ERROR,
               "closed");
  ty_pending_destroy(pending);

  void* rows = ty_rows_values(trip.rows)->data;
  EXPECT_TRUE(live.contains(rows));
  ty_rows_destroy(std::exchange(trip.rows, nullptr));
  EXPECT_FALSE(live.contains(rows));
  EXPECT_EQ(*static_cast<const std::int32_t*>(ty_route_rows_needed(trip.route)->data),
            std::ranges::count_if(trip.batch.ids, [](int id) { return id >= 0; }));
  ty_route_destroy(std::exchange(trip.route, nullptr));
  EXPECT_TRUE(live.empty());
}

}  // namespace
}  // namespace tokenyard::testing
