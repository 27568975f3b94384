#include <gtest/gtest.h>

#include <algorithm>

#include "exchange/testing.h"
#include "tokenyard/layer.h"

namespace tokenyard::testing {
namespace {

constexpr int kHidden = 19;

// Expert e is (e + 1) × relu, as two diagonal matrices.
void run_layer(Exchange* exchange, const ExchangeConfig& config, const std::vector<int>& local, int seed) {
  const auto count = std::ssize(local);
  std::vector<float> up(count * kHidden * kHidden);
  std::vector<float> down(up.size());
  for (std::int64_t row = 0; row < count * kHidden; ++row) {
    up[row * kHidden + row % kHidden] = 1;
    down[row * kHidden + row % kHidden] = static_cast<float>(local[row / kHidden] + 1);
  }
  const Experts weights{.gate_up = Tensor::dense(up.data(), {count, kHidden, kHidden}, DType::kFloat32),
                        .down = Tensor::dense(down.data(), {count, kHidden, kHidden}, DType::kFloat32),
                        .activation = {.kind = Activation::Kind::kRelu}};
  std::mt19937 random(seed);
  for (const int tokens : {0, 2, 50}) {
    Batch batch(config, tokens, random);
    const Tensor out =
        moe(batch.x(), batch.topk_ids(), batch.topk_weights(), weights, {.exchange = exchange});
    EXPECT_EQ(values_of(out), batch.expected([](int expert, float value) {
      return static_cast<float>(expert + 1) * std::max(value, 0.0F);
    }));
  }
}

TEST(Moe, IsExactWithAndWithoutAnExchange) {
  const ExchangeConfig config{.num_experts = 3, .top_k = 2, .hidden = kHidden, .max_tokens = 50};
  run_layer(nullptr, config, {0, 1, 2}, 0);
  on_threads(4, [&](const RankGroup& member) {
    Exchange exchange(member, config);
    run_layer(&exchange, config, exchange.local_experts(), member.rank);
  });
}

}  // namespace
}  // namespace tokenyard::testing
