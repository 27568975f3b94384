// Hands errors to the process-wide check(). Any thread may call these, and neither makes a CUDA call.
#pragma once

#include <exception>
#include <functional>

namespace tokenyard {

// check() will throw it, once. Only the latest few are kept.
void defer_error(std::exception_ptr error);

// Each check() calls `poll`, with no lock held. It throws what it finds, or returns false to be forgotten.
void watch_errors(std::function<bool()> poll);

}  // namespace tokenyard
