// What the layer needs to overlap its exchange with its experts.
#pragma once

#include <optional>

#include "exchange/pipeline/schedule.h"
#include "tokenyard/layer.h"

namespace tokenyard {

// Nothing if the layer's steps should run in a row.
std::optional<Schedule> schedule_layer(const Tensor& x, const Experts& weights, const MoeOptions& options,
                                       const Context& context);

// Views of one wave's share.
Experts some_experts(Experts all, int first, int count);
Groups some_groups(const Groups& all, int first, int count);

}  // namespace tokenyard
