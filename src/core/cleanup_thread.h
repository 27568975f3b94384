// A thread that drops references for those who may not: CUDA's callbacks cannot call CUDA, or wait.
#pragma once

#include <memory>

#include "tokenyard/tensor.h"

namespace tokenyard {

void release_in_background(std::shared_ptr<void> object);

namespace gpu {
// The same with `device` current, and without spoiling a capture.
void release_later(Device device, std::shared_ptr<void> object);
}  // namespace gpu

// Whether this is that thread.
bool on_cleanup_thread();

// Waits for the release under way. Later objects are left to the end of the process.
void stop_cleanup_thread();

// Whether exit() has begun, after which CUDA's host memory may go at any moment.
bool exiting();

}  // namespace tokenyard
