// The whole layer for a few tokens on one rank, where planning and launching would take longer than reading
// the weights. It has the bits of the three steps.
#pragma once

#include <optional>
#include <vector>

#include "tokenyard/layer.h"

namespace tokenyard::gpu {

// For arguments that have passed check_moe.
bool takes_few_tokens(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                      const Experts& weights, const MoeOptions& options, const Context& context);

// `bias` is as in combine.
Tensor moe_of_few_tokens(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                         const Experts& weights, const std::vector<Tensor>& bias,
                         const std::optional<Tensor>& given_out, const Context& context);

}  // namespace tokenyard::gpu
