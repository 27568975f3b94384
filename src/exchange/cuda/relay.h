// Launches the steps of relay/steps.h.
#pragma once

#include "core/cuda/runtime.h"
#include "exchange/internode/tasks.h"

namespace tokenyard::gpu {

void launch(const Queue& queue, relay::Chore chore, const relay::Job& job);
void launch(const Queue& queue, relay::Move move, const relay::Job& job);

}  // namespace tokenyard::gpu
