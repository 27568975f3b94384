// The checks of what a trainer keeps for its weights.
#pragma once

#include <string_view>

#include "gemm/common/weights.h"
#include "tokenyard/backward.h"

namespace tokenyard {

// `w` has passed check_weights, and `format` is the call's.
void check_kept(std::string_view name, const Kept& kept, const Weights& w, Format format);

// The same for each of the experts' weights.
void check_kept(const Wanted& wanted, const Experts& weights, Format format);

}  // namespace tokenyard
