// The last step of a layer that has no exchange: each token's sum over its slots, in their order. It gives
// the bits that combine would.
#pragma once

#include "core/cuda/runtime.h"
#include "core/device_errors.h"
#include "core/matrix.h"

namespace tokenyard::gpu {

// An earlier kernel has waited for the ids and the weights. Only the rows and their positions are waited for
// here. A token with a bad id becomes NaN.
struct SumSlotsArgs {
  int tokens = 0;
  int top_k = 0;
  int experts = 0;
  int hidden = 0;  // A multiple of 8.
  Matrix ids;
  Matrix topk_weights;             // Unless the rows are weighted already.
  Matrix rows;                     // One for each slot, aligned.
  const int* positions = nullptr;  // Of each slot among those, if they are not in order.
  Matrix bias[2];                  // As in combine.
  Matrix out;
  DeviceErrors* errors = nullptr;
};

void sum_slots(const Queue& queue, const SumSlotsArgs& args);

}  // namespace tokenyard::gpu
