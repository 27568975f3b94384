// Chooses each token's experts, and their weights, from a router's logits.
#pragma once

#include <cstdint>
#include <optional>

#include "tokenyard/context.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

inline constexpr int kMaxExpertGroups = 1024;

// How logits become scores.
enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouterOptions {
  Scoring scoring = Scoring::kSoftmax;
  std::optional<Tensor> bias;  // [experts]. Added to the scores for the choice, but not for the weights.

  // Set both or neither. The experts form `groups` equal runs, and a token chooses only among the best
  // `top_groups` of those. A group counts as the sum of its `group_top` best scores, with their bias.
  std::optional<std::int64_t> groups, top_groups;
  std::int64_t group_top = 2;

  bool renormalize = false;  // Divides a token's weights by their sum plus 1e-20.
  float scale = 1.0F;        // Multiplies them after that.
};

// Both are [tokens, top_k], with the best first.
struct Choices {
  Tensor ids;      // int32
  Tensor weights;  // float32
};

// `logits` is [tokens, experts]. It and the bias are bfloat16, float16 or float32.
//
// Ties go to the lower id. An expert whose logit or bias is -inf is never chosen, and slots that are left
// over have id -1 and weight 0. NaN ranks above every number, so a token with a NaN logit gets a NaN weight.
Choices route(const Tensor& logits, std::int64_t top_k, const RouterOptions& options = {},
              const Context& context = {});

}  // namespace tokenyard
