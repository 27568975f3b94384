// What the layer needs to overlap its exchange with its experts.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "exchange/pipeline/schedule.h"
#include "tokenyard/layer.h"

namespace tokenyard {

// Nothing if the layer's steps should run in a row.
std::optional<Schedule> schedule_layer(const Tensor& x, const Experts& weights, const MoeOptions& options,
                                       const Context& context);

// For a layer that has an exchange.
std::optional<BackwardSchedule> schedule_layer_backward(const Tensor& x, const Experts& weights,
                                                        const MoeOptions& options, const Context& context);

// For a dispatch that is not pipelined: L2 fetches the first weights until the result is destroyed.
std::shared_ptr<void> prefetch_beside_dispatch(const Tensor& x, const Experts& weights,
                                               const MoeOptions& options, const Context& context);

// Views of one wave's share.
Experts some_experts(Experts all, int first, int count);
Groups some_groups(const Groups& all, int first, int count);

namespace gpu {
// For a rank that expects `slots` rows, and shares L2 with `neighbours` ranks, itself included.
void prefetch_weights(const Tensor& stack, std::int64_t slots, int neighbours, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
