// Launches the tasks of internode/tasks.h.
#pragma once

#include "core/cuda/runtime.h"
#include "exchange/internode/tasks.h"

namespace tokenyard::gpu {

void launch(const Queue& queue, internode::Task task, const internode::Job& job);
void launch(const Queue& queue, internode::RowTask task, const internode::Job& job);

}  // namespace tokenyard::gpu
