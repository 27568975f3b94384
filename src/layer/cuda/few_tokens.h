// What the host hands to the two kernels for a few tokens. Nothing is planned: slot s is row s of the
// intermediate.
#pragma once

#include <cstdint>

#include "core/cuda/runtime.h"
#include "core/device_errors.h"
#include "core/matrix.h"
#include "gemm/common/few_tokens.h"
#include "tokenyard/activation.h"

namespace tokenyard::gpu {

static_assert(kFewSlots == 2 * kWarp);

// One projection of every expert.
struct Projection {
  Matrix first;  // That of expert 0.
  std::int64_t expert_step = 0;
  Matrix bias;
};

struct FewTokensArgs {
  int tokens, top_k, experts, hidden, inner;
  Matrix x, ids, weights, intermediate, out;
  Projection gate, up, down;  // With no gate, `up` is `gate` again.
  Activation activation;
  Matrix bias[2];  // As in combine.
  DeviceErrors* errors;

  TY_HD int slots() const { return tokens * top_k; }
};

void launch_few_tokens(const Queue& queue, const FewTokensArgs& args);

}  // namespace tokenyard::gpu
