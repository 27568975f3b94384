// The experts, and the whole layer from tokens to tokens.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "tokenyard/activation.h"
#include "tokenyard/context.h"
#include "tokenyard/exchange.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

// One rank's experts. Expert e computes down[e] · act(gate_up[e] · row + gate_up_bias[e]) + down_bias[e].
struct Experts {
  Tensor gate_up;            // [experts, 2 × inner, hidden]; `inner` rows if there is no gate or `up` is set.
  Tensor down;               // [experts, hidden, inner]
  std::optional<Tensor> up;  // [experts, inner, hidden]. If set, `gate_up` holds only the gate.
  std::optional<Tensor> gate_up_bias;  // [experts, 2 × inner], or [experts, inner] if there is no gate.
  std::optional<Tensor> down_bias;     // [experts, hidden]
  Activation activation;

  // Runs unfused in place of `activation`. It takes the whole first product, gate then up if they are
  // separate, and returns [capacity, inner].
  std::function<Tensor(const Tensor&)> custom_activation;
};

struct ExpertsOptions {
  std::optional<Tensor> weights;  // float32 [capacity]: scales each row's result.
  std::optional<Tensor> out;      // Its rows in no group stay untouched.
};

// `rows` and the result are [capacity, hidden].
Tensor experts(const Tensor& rows, const Experts& weights, const Groups& groups,
               const ExpertsOptions& options = {}, const Context& context = {});

struct MoeOptions {
  Exchange* exchange = nullptr;  // Without one, every expert is local.
  std::optional<std::int64_t> max_tokens;
  std::optional<std::int64_t> capacity;
  std::optional<Tensor> out;
};

// out[t] = Σ topk_weights[t, k] · expert topk_ids[t, k] of x[t], over the slots whose id is not negative.
Tensor moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Experts& weights,
           const MoeOptions& options = {}, const Context& context = {});

}  // namespace tokenyard
