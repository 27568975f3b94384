// The whole layer for a few tokens on one rank, where planning and launching would take longer than reading
// the weights. Its results are bit-identical to those of dispatch, experts and combine called in turn.
#pragma once

#include <optional>
#include <vector>

#include "tokenyard/layer.h"

namespace tokenyard::gpu {

// For a call for which select_kernel() has chosen kFewTokens. `bias` is as in combine.
Tensor moe_of_few_tokens(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                         const Experts& weights, const std::vector<Tensor>& bias,
                         const std::optional<Tensor>& given_out, const Context& context);

}  // namespace tokenyard::gpu
