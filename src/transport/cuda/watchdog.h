// A thread that keeps the deadline of transfers on a stream. In a graph the host does not even know that they
// run. So a tiny kernel before and after each send_recv adds one to LinkState::transfer_marks, and the thread
// acts if that number stays odd for too long.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "core/cuda/runtime.h"
#include "transport/transport.h"

namespace tokenyard::gpu {

// Queues that kernel. It adds `bytes` to the count of those sent. If the device keeps the count, `total` is
// where.
void mark_transfer(const Queue& queue, LinkState& state, std::int64_t bytes = 0,
                   const std::uint64_t* total = nullptr);

// The kernels that follow a transfer then trust nothing that it leaves. Any peer may have been the silent
// one.
void mark_broken(LinkState& state, const std::vector<int>& peers);

// Calls `release` again and again while a transfer is overdue. It must mark the link broken and end the wait.
std::jthread start_watchdog(LinkState& state, double timeout, std::function<void()> release);

}  // namespace tokenyard::gpu
