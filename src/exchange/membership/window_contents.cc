#include "exchange/membership/window_contents.h"

#include <algorithm>
#include <cstddef>
#include <span>

#include "exchange/protocol/sequencing.h"

namespace tokenyard {
namespace {

// Of the staging area.
void initialise_tables(Window& window, int rank, const WindowLayout& layout, const Topology& topology) {
  const int own = topology.host_of(rank);
  std::vector<std::int16_t> tables;
  const auto add = [&](int value) { tables.push_back(static_cast<std::int16_t>(value)); };
  for (int other = 0; other < layout.shape.ranks; ++other) {
    const int host = topology.host_of(other);
    add(host == own || host == Topology::kNowhere ? -1 : host - (host > own ? 1 : 0));
  }
  std::ranges::for_each(topology.relays_of(rank), add);
  std::ranges::for_each(topology.sources_of(rank), add);
  window.initialise(staging_of(rank, layout, topology).remote_host_of, std::as_bytes(std::span(tables)));
}

}  // namespace

StagingLayout staging_of(int rank, const WindowLayout& layout, const Topology& topology) {
  return {layout, topology.hosts() - 1, static_cast<int>(topology.sources_of(rank).size())};
}

void initialise_windows(Connection& connection, Device device, const Windows& windows, int rank,
                        const Topology& topology, const Placement& placement, std::uint32_t epoch) {
  const WindowLayout& layout = connection.at.layout;
  const StagingLayout staging = staging_of(rank, layout, topology);
  std::vector<std::byte> head(layout.wanted);
  if (!placement.excluded().empty()) {
    connection.sink = make_window(device, layout.weights, nullptr);
    connection.sink->initialise(0, head);
  }
  reset_signals(head.data(), layout, placement.excluded());
  std::byte** peers = WindowView(head.data(), layout, 0).peers();
  for (const int other : placement.excluded()) peers[other] = connection.sink->data();
  for (int holder = 0; holder < layout.shape.ranks; ++holder) {
    if (!windows.by_rank[holder]) continue;
    peers[holder] = windows.by_rank[holder]->data();
    for (int index = 0; const int source : topology.sources_of(holder))
      peers[source] = peers[holder] + staging.relay_window(index++);
  }
  Window& window = *windows.by_rank[rank];
  window.initialise(0, head);
  // New memory may hold the packets of an earlier window.
  const std::vector<std::byte> no_packets(layout.weights - layout.pushed_weights);
  if (!no_packets.empty()) window.initialise(layout.pushed_weights, no_packets);
  for (int index = 0; index < staging.relay_windows; ++index) {
    window.initialise(staging.relay_window(index), head);
    // What follows a relay window's inbox starts clear, for mark_held_slots.
    window.initialise(staging.relay_window(index) + layout.bytes,
                      std::vector<std::byte>(ReturnLayout(layout).bytes() - layout.bytes));
  }
  if (layout.shape.relayed) {
    initialise_tables(window, rank, layout, topology);
    connection.private_memory.reset();  // An earlier attempt may have been on one host.
  } else {
    connection.private_memory = make_window(device, layout.private_bytes, nullptr);
    connection.private_memory->initialise(0, std::span(head).first(layout.private_bytes));
  }
  write_epoch(connection.private_memory ? *connection.private_memory : window, layout, placement, epoch);
}

void write_epoch(Window& private_state, const WindowLayout& layout, const Placement& placement,
                 std::uint32_t epoch) {
  const std::vector<std::byte> table = placement.table();
  const EpochInfo epoch_info{epoch, table.empty() ? 0U : 1U};
  if (!table.empty()) private_state.initialise(layout.expert_map, table);
  private_state.initialise(offsetof(Control, epoch_info), std::as_bytes(std::span(&epoch_info, 1)));
}

}  // namespace tokenyard
