// CUDA tells the library that a graph has ended in a callback, which may neither call CUDA nor wait. So what
// the graph held is handed to the cleanup thread, which drops the references.
#pragma once

#include <memory>

#include "tokenyard/tensor.h"

namespace tokenyard {

// Drops `object` on the cleanup thread.
void release_in_background(std::shared_ptr<void> object);

namespace gpu {
// The same with `device` current, and without spoiling a capture.
void release_later(Device device, std::shared_ptr<void> object);
}  // namespace gpu

// Whether the caller runs on the cleanup thread.
bool on_cleanup_thread();

// Waits for the release under way. Later objects are left to the end of the process.
void stop_cleanup_thread();

// Whether exit() has begun, after which CUDA's host memory may go at any moment.
bool exiting();

}  // namespace tokenyard
