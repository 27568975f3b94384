// What the host writes into a fresh window before any call uses it, and again when the placement changes.
#pragma once

#include <cstdint>
#include <vector>

#include "exchange/internode/staging_layout.h"
#include "exchange/runtime/connection.h"
#include "placement/placement.h"
#include "transport/connect.h"

namespace tokenyard {

StagingLayout staging_of(int rank, const WindowLayout& layout, const Topology& topology);

// Fills the window of `rank`, its private state and its relay windows. Gives the connection, which has its
// layout, the private memory and the sink that it needs.
void initialise_windows(Connection& connection, Device device, const Windows& windows, int rank,
                        const Topology& topology, const Placement& placement, std::uint32_t epoch);

// The epoch and the expert map. No kernel may be using them.
void write_epoch(Window& private_state, const WindowLayout& layout, const Placement& placement,
                 std::uint32_t epoch);

}  // namespace tokenyard
