// The errors that no live Exchange is there to throw.
#pragma once

#include "tokenyard/context.h"

namespace tokenyard {

// Waits for the context's stream, and throws one error that this process has not been told of yet:
// RoutingError for a bad id in a GPU call with no exchange, ValueError for groups that a GPU found to be bad,
// or what an exchange left behind when it closed. Each is thrown once.
void check(Device device, const Context& context = {});

}  // namespace tokenyard
