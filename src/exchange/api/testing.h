// Ranks as threads, and tensors in vectors, for the C++ tests.
#pragma once

#include <cstdint>
#include <future>
#include <random>
#include <vector>

#include "tokenyard/exchange.h"

namespace tokenyard::testing {

template <class Body>
void on_members(const std::vector<RankGroup>& members, Body body) {
  std::vector<std::future<void>> ranks;
  ranks.reserve(members.size());
  for (const RankGroup& member : members) ranks.push_back(std::async(std::launch::async, body, member));
  for (auto& rank : ranks) rank.get();
}

template <class Body>
void on_threads(int size, Body body) {
  on_members(local_group(size), body);
}

// Small integers, so that sums are exact. One slot in `experts + 1` is unused.
struct Batch {
  Batch(const ExchangeConfig& config, std::int64_t count, std::mt19937& random)
      : tokens(count),
        top_k(config.top_k),
        hidden(config.hidden),
        values(tokens * hidden),
        ids(tokens * top_k),
        weights(ids.size()) {
    for (float& value : values) value = static_cast<float>(random() % 9) - 4;
    for (float& weight : weights) weight = static_cast<float>(random() % 4);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % (config.num_experts + 1)) - 1;
  }

  Tensor x() { return Tensor::dense(values.data(), {tokens, hidden}, DType::kFloat32); }
  Tensor topk_ids() { return Tensor::dense(ids.data(), {tokens, top_k}, DType::kInt32); }
  Tensor topk_weights() { return Tensor::dense(weights.data(), {tokens, top_k}, DType::kFloat32); }

  // The layer's result, if expert(e, value) is what expert e makes of each value.
  template <class Expert>
  std::vector<float> expected(Expert expert) const {
    std::vector<float> out(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      for (std::size_t slot = i / hidden * top_k; slot < (i / hidden + 1) * top_k; ++slot) {
        if (ids[slot] >= 0) out[i] += weights[slot] * expert(ids[slot], values[i]);
      }
    }
    return out;
  }

  std::int64_t tokens, top_k, hidden;
  std::vector<float> values;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
};

inline std::vector<float> values_of(const Tensor& tensor) {
  return {tensor.as<float>(), tensor.as<float>() + tensor.elements()};
}

}  // namespace tokenyard::testing
