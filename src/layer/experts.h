#pragma once

#include <cstdint>

#include "tokenyard/layer.h"

namespace tokenyard {

// Checks the weights against `rows`, or the tokens that they will be made from.
void check_experts(const Experts& weights, std::int64_t count, const Tensor& rows);

}  // namespace tokenyard
