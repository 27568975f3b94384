#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "core/matrix.h"
#include "exchange/api/testing.h"
#include "tokenyard/backward.h"
#include "tokenyard/errors.h"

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
    MoeSaved saved;
    const MoeOptions options{.exchange = exchange, .saved = &saved};
    const Tensor out = moe(batch.x(), batch.topk_ids(), batch.topk_weights(), weights, options);
    EXPECT_EQ(values_of(out), batch.expected([](int expert, float value) {
      return static_cast<float>(expert + 1) * std::max(value, 0.0F);
    }));

    // The layer is linear where it is not zero, so x as the gradient of the result gives the result again.
    const Gradients found = moe_backward(batch.x(), batch.x(), saved, weights, options);
    EXPECT_EQ(values_of(found.rows.value_or(Tensor{})), values_of(out));
    const std::vector<float> x = values_of(batch.x());
    const std::vector<float> of_weights = values_of(found.weights.value_or(Tensor{}));
    for (std::int64_t slot = 0; slot < tokens * config.top_k; ++slot) {
      float squares = 0;
      for (const float value : std::span(x).subspan(slot / config.top_k * kHidden, kHidden))
        squares += value * std::max(value, 0.0F);
      const auto expert = Matrix(batch.topk_ids()).integer(slot / config.top_k, slot % config.top_k);
      EXPECT_EQ(of_weights[slot], expert < 0 ? 0 : static_cast<float>(expert + 1) * squares);
    }
  }
}

TEST(Moe, IsExactBothWaysWithAndWithoutAnExchange) {
  const ExchangeConfig config{.num_experts = 3, .top_k = 2, .hidden = kHidden, .max_tokens = 50};
  run_layer(nullptr, config, {0, 1, 2}, 0);
  on_threads(4, [&](const RankGroup& member) {
    Exchange exchange(member, config);
    run_layer(&exchange, config, exchange.local_experts(), member.rank);
  });
}

TEST(Moe, BackwardFollowsTheRouteThatThePipelineLeft) {
  const ExchangeConfig config{.num_experts = 13, .top_k = 2, .hidden = kHidden, .max_tokens = 50};
  setenv("TOKENYARD_WAVES", "3", 1);
  on_threads(4, [&](const RankGroup& member) {
    Exchange exchange(member, config);
    run_layer(&exchange, config, exchange.local_experts(), member.rank);
  });
  unsetenv("TOKENYARD_WAVES");
}

TEST(Moe, KeptWeightsGiveTheSameGradientsAndAddThemToTheirSums) {
  constexpr int kExperts = 2, kWidth = 130;
  const ExchangeConfig config{.num_experts = kExperts, .top_k = 2, .hidden = kWidth, .max_tokens = 9};
  std::mt19937 random(config.max_tokens);
  std::vector<float> values(std::size_t{kExperts} * kWidth * kWidth), total(values.size());
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  const Tensor w = Tensor::dense(values.data(), {kExperts, kWidth, kWidth}, DType::kFloat32);
  Batch batch(config, 9, random);
  const auto gradients = [&](const Experts& weights, const Wanted& wanted) {
    MoeSaved saved;
    const MoeOptions options{.format = Format::kFp8, .saved = &saved};
    moe(batch.x(), batch.topk_ids(), batch.topk_weights(), weights, options);
    return moe_backward(batch.x(), batch.x(), saved, weights, options, wanted);
  };
  const Experts plain{.gate_up = w, .down = w, .activation = {.kind = Activation::Kind::kRelu}};
  const Gradients expected = gradients(plain, {});

  const Fp8Weights fp8 = quantize_for_training(w);
  Experts copied = plain;
  copied.gate_up = copied.down = fp8.weights.data;
  copied.gate_up_scaling = copied.down_scaling = scaling_of(fp8.weights);
  const Tensor sum = Tensor::dense(total.data(), {kExperts, kWidth, kWidth}, DType::kFloat32);
  const Gradients found =
      gradients(copied, {.gate_up_kept = {fp8.transposed, sum}, .down_kept = {fp8.transposed}});
  EXPECT_EQ(values_of(found.rows.value_or(Tensor{})), values_of(expected.rows.value_or(Tensor{})));
  EXPECT_EQ(values_of(found.down.value_or(Tensor{})), values_of(expected.down.value_or(Tensor{})));
  EXPECT_FALSE(found.gate_up.has_value());
  EXPECT_EQ(total, values_of(expected.gate_up.value_or(Tensor{})));

  EXPECT_THROW(gradients(plain, {.down_kept = {Values(w)}}), ValueError);
  EXPECT_THROW(gradients(copied, {.down_kept = {.sum = sum.slice(1, 0, 1)}}), ValueError);
  EXPECT_THROW(gradients(copied, {.down_kept = {quantize_for_training(w.slice(1, 0, 1)).transposed}}),
               ValueError);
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
