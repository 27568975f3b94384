// What the host writes into a fresh window before any call uses it, and again when the placement changes.
#pragma once

#include <cstdint>
#include <vector>

#include "exchange/internode/staging_layout.h"
#include "placement/placement.h"
#include "transport/connect.h"

namespace tokenyard {

StagingLayout staging_of(int rank, const WindowLayout& layout, const Topology& topology);

// The flags and the peers' addresses, in the window of `rank` and in its relay windows. The `excluded` ranks
// get the address of `sink`.
void initialise_windows(const Windows& windows, int rank, const WindowLayout& layout,
                        const Topology& topology, const std::vector<int>& excluded, Window* sink);

// The tables of the staging area, if there are several hosts.
void initialise_tables(Window& window, int rank, const WindowLayout& layout, const Topology& topology);

// The epoch and the expert map. No kernel may be using the window.
void write_epoch(Window& window, const WindowLayout& layout, const Placement& placement, std::uint32_t epoch);

}  // namespace tokenyard
