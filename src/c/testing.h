// For the tests of the C interface, which call nothing else of the library.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include "exchange/api/testing.h"
#include "tokenyard.h"

#define ASSERT_OK(call) ASSERT_EQ(call, TY_SUCCESS) << ty_last_error()->message

namespace tokenyard::testing {

constexpr int kExperts = 5, kTopK = 2, kHidden = 32, kTokens = 6;

inline void expect_error(ty_status got, ty_status status, const std::string& words) {
  const ty_error& error = *ty_last_error();
  EXPECT_EQ(got, status) << words;
  EXPECT_EQ(error.status, status);
  EXPECT_NE(std::string(error.message).find(words), std::string::npos) << error.message;
}

inline ty_exchange_config small_config() {
  ty_exchange_config config = TY_EXCHANGE_CONFIG_INIT;
  config.num_experts = kExperts;
  config.top_k = kTopK;
  config.hidden = kHidden;
  config.max_tokens = kTokens;
  return config;
}

inline ty_exchange_attributes attributes_of(const ty_exchange* exchange) {
  ty_exchange_attributes attributes = TY_EXCHANGE_ATTRIBUTES_INIT;
  EXPECT_EQ(ty_exchange_get_attributes(exchange, &attributes), TY_SUCCESS);
  return attributes;
}

// Runs body(exchange, rank) on a thread for each group, and destroys the groups.
template <class Body>
void on_groups(const std::vector<ty_rank_group*>& groups, const ty_exchange_config& config, Body body) {
  const auto run = [&](ty_rank_group* group) {
    ty_exchange* exchange = nullptr;
    const ty_status status = ty_exchange_create(group, &config, &exchange);
    ty_rank_group_destroy(group);
    ASSERT_OK(status);
    body(exchange, attributes_of(exchange).rank);
    ty_exchange_destroy(exchange);
  };
  std::vector<std::future<void>> ranks;
  ranks.reserve(groups.size());
  for (ty_rank_group* group : groups) ranks.push_back(std::async(std::launch::async, run, group));
}

inline std::vector<ty_rank_group*> local_members(int size) {
  std::vector<ty_rank_group*> groups(size);
  EXPECT_EQ(ty_local_group(size, groups.data()), TY_SUCCESS);
  return groups;
}

inline ty_tensor floats(std::vector<float>& values, std::int64_t width) {
  return TY_TENSOR_INIT(values.data(), TY_FLOAT32, TY_CPU, 2, std::ssize(values) / width, width);
}

// A batch with its views, room for its result, and the handles of its dispatch.
struct RoundTrip {
  explicit RoundTrip(int seed) : random(seed) {}
  RoundTrip(const RoundTrip&) = delete;
  ~RoundTrip() {
    ty_rows_destroy(rows);
    ty_route_destroy(route);
  }

  ty_status dispatch(ty_exchange* exchange, const ty_dispatch_options* options = nullptr,
                     const ty_context* context = nullptr) {
    return ty_dispatch(exchange, &x, &ids, &weights, options, context, &rows, &route);
  }

  ty_combine_options weighted() const {
    ty_combine_options options = TY_COMBINE_OPTIONS_INIT;
    options.weights = ty_rows_weights(rows);
    return options;
  }

  // As if every expert returned its rows.
  ty_status combine(ty_exchange* exchange) {
    const ty_combine_options options = weighted();
    return ty_combine(exchange, ty_rows_values(rows), route, &options, nullptr, &out);
  }
  std::vector<float> echoed() const {
    return batch.expected([](int /*expert*/, float value) { return value; });
  }

  std::mt19937 random;
  Batch batch{{.num_experts = kExperts, .top_k = kTopK, .hidden = kHidden}, kTokens, random};
  std::vector<float> result = std::vector<float>(batch.values.size());
  ty_tensor x = floats(batch.values, kHidden);
  ty_tensor ids = TY_TENSOR_INIT(batch.ids.data(), TY_INT32, TY_CPU, 2, kTokens, kTopK);
  ty_tensor weights = floats(batch.weights, kTopK);
  ty_tensor out = floats(result, kHidden);
  ty_rows* rows = nullptr;
  ty_route* route = nullptr;
};

}  // namespace tokenyard::testing
