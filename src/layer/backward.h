// experts_backward after its checks, as moe_backward runs it.
#pragma once

#include <functional>

#include "layer/row_input.h"
#include "tokenyard/backward.h"

namespace tokenyard {

// How the gradients of the rows and of their weights go back to the tokens.
struct ToTokens {
  // It is called once they are there, before the experts' weights get theirs. It may replace the two.
  std::function<void(Gradients&)> send;

  // On one rank, as in SlotSums. A weight gradient may then do what `send` would have.
  std::optional<Tensor> slot_rows{};

  // It is called after each of down's two GEMMs, and may change the `sms` of the pass's context.
  std::function<void()> after_down{};
};

// `grad` is plain, and either has its tokens or is fetched at once.
Gradients run_experts_backward(RowInput grad, RowInput& rows, const Experts& weights, const Groups& groups,
                               const ExpertsOptions& options, const Wanted& wanted, const Context& context,
                               const ToTokens& to_tokens = {});

}  // namespace tokenyard
