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

// Elements of 1 on the diagonal, under scales of 4 and then 1 / 2, in a width that leaves each last block
// short.
TEST(Moe, TakesQuantisedWeights) {
  constexpr int kWidth = 38;
  const ExchangeConfig config{.num_experts = 1, .top_k = 2, .hidden = kWidth, .max_tokens = 9};
  std::vector<std::uint8_t> codes(std::size_t{kWidth} * kWidth / 2);
  for (int row = 0; row < kWidth; ++row) codes[(row * kWidth + row) / 2] = 0x2 << (row % 2 * 4);
  std::vector<std::uint8_t> fours(std::size_t{kWidth} * 2, 129);
  std::vector<std::uint8_t> halves(fours.size(), 126);
  const auto scaling = [](std::vector<std::uint8_t>& scales) {
    return Scaling{Format::kMxfp4, Tensor::dense(scales.data(), {1, kWidth, 2}, DType::kUInt8)};
  };
  const Tensor data = Tensor::dense(codes.data(), {1, kWidth, kWidth / 2}, DType::kUInt8);
  const Experts weights{.gate_up = data,
                        .down = data,
                        .activation = {.kind = Activation::Kind::kRelu},
                        .gate_up_scaling = scaling(fours),
                        .down_scaling = scaling(halves)};
  std::mt19937 random(config.max_tokens);
  Batch batch(config, 9, random);
  EXPECT_EQ(values_of(moe(batch.x(), batch.topk_ids(), batch.topk_weights(), weights)),
            batch.expected([](int /*expert*/, float value) { return 2 * std::max(value, 0.0F); }));
}

}  // namespace
}  // namespace tokenyard::testing
