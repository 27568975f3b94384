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

// What a quantised weight has beside its elements, as in Values, with a leading dimension of experts.
struct Scaling {
  Format format = Format::kPlain;
  Tensor scales;
  Tensor outer_scale;    // Optional, and for kNvfp4 alone.
  Tensor zero_points{};  // Optional, and for INT4 alone.
  Repacking repacking = Repacking::kNone;
};

inline Scaling scaling_of(const Values& weights) {
  return {weights.format, weights.scales, weights.outer_scale, weights.zero_points, weights.repacking};
}

// One rank's experts. Expert e computes down[e] · act(gate_up[e] · row + gate_up_bias[e]) + down_bias[e].
struct Experts {
  Tensor gate_up;            // [experts, 2 × inner, hidden]; `inner` rows if there is no gate or `up` is set.
  Tensor down;               // [experts, hidden, inner]
  std::optional<Tensor> up;  // [experts, inner, hidden]. If set, `gate_up` holds only the gate.
  std::optional<Tensor> gate_up_bias;  // [experts, 2 × inner], or [experts, inner] if there is no gate.
  std::optional<Tensor> down_bias;     // [experts, hidden]
  Activation activation;

  // Runs unfused in place of `activation`. It takes the preactivation, which is the first GEMM's result, gate
  // then up if they are separate. It returns the intermediate, [capacity, inner].
  std::function<Tensor(const Tensor&)> custom_activation;

  // If one has a format, its weight above holds the elements.
  Scaling gate_up_scaling{}, down_scaling{}, up_scaling{};
};

struct ExpertsOptions {
  std::optional<Tensor> weights;  // float32 [capacity]: scales each row's result.
  std::optional<Tensor> out;      // Its rows in no group stay untouched.

  // Of the rows that enter each GEMM. By default that is kFp8 for kFp8Block weights, kFp8Row for kFp8Row
  // weights, and for weights that are repacked for FP8 rows, the format of those. Others take their rows as
  // they come. kFp8 quantises plain weights too, on every call.
  Format format = Format::kPlain;

  // [capacity, 2 × inner], or `inner` wide if there is no gate, of the type of the result. It receives the
  // first GEMM's result, so that experts_backward need not work it out again. The result's bits do not
  // change.
  std::optional<Tensor> preactivation;
};

// `rows` and the result are [capacity, hidden]. Quantised rows give bfloat16, or the type of `out`.
Tensor experts(const Values& rows, const Experts& weights, const Groups& groups,
               const ExpertsOptions& options = {}, const Context& context = {});

// The steps of a layer that has no exchange and need not make its rows. The first is the dispatch of a
// local_exchange() for exactly these tokens, but that it gives only the weights and the route.
Dispatched local_route(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                       std::int64_t num_experts, const Context& context = {});

// `experts` on the rows that `x` has in such a route. With options.preactivation and many plain rows,
// Hopper's first GEMM gathers them as it runs.
Tensor experts_of_tokens(const Tensor& x, const Route& route, const Experts& weights,
                         const ExpertsOptions& options = {}, const Context& context = {});

// What moe leaves for moe_backward.
struct MoeSaved {
  Route route;
  Tensor weights;                       // float32 [capacity]
  std::optional<Tensor> preactivation;  // As in ExpertsOptions. Drop it to save memory, for one more GEMM.
  std::int64_t top_k = 0;
};

struct MoeOptions {
  Exchange* exchange = nullptr;  // Without one, every expert is local.
  std::optional<std::int64_t> max_tokens;
  std::optional<std::int64_t> capacity;
  std::optional<Tensor> out;
  Format format = Format::kPlain;  // As in ExpertsOptions. Tokens travel as the first GEMM takes them.
  MoeSaved* saved = nullptr;

  // The result's float32 sum starts from these two, as from combine's biases. moe_backward ignores them.
  std::optional<Tensor> bias{};     // [tokens, hidden], of the type of x.
  const Experts* shared = nullptr;  // One expert that takes every token. It runs while the tokens travel.

  // A token's bits then depend on no other token, and are those of dispatch, experts and combine called in
  // turn with an expected_rows other than 1. An exchange must itself be invariant.
  bool invariant = false;
};

// out[t] = Σ topk_weights[t, k] · expert topk_ids[t, k] of x[t], over the slots whose id is not negative.
Tensor moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Experts& weights,
           const MoeOptions& options = {}, const Context& context = {});

// Each throws what its call would, dispatch's own checks apart. Whoever takes the steps one by one can so
// refuse a bad argument while nothing has been sent.
void check_experts(const Values& rows, const Experts& weights, const Groups& groups,
                   const ExpertsOptions& options = {}, const Context& context = {});
void check_moe(const Tensor& x, const Tensor& topk_ids, const Experts& weights,
               const MoeOptions& options = {});

}  // namespace tokenyard
