#pragma once

#include <cstdint>

#include "tokenyard/layer.h"

namespace tokenyard {

// Checks the weights and `format` against `rows`, or the tokens that they will be made from.
void check_experts(const Experts& weights, std::int64_t count, const Values& rows, Format format);

// The format in which rows enter the first product, or kPlain if it takes them as they are.
Format first_format(const Experts& weights, Format format);

}  // namespace tokenyard
