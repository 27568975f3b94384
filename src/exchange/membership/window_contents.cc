#include "exchange/membership/window_contents.h"

#include <algorithm>
#include <cstddef>
#include <span>

#include "exchange/protocol/sequencing.h"

namespace tokenyard {

StagingLayout staging_of(int rank, const WindowLayout& layout, const Topology& topology) {
  return {layout, topology.hosts() - 1, static_cast<int>(topology.sources_of(rank).size())};
}

void initialise_windows(const Windows& windows, int rank, const WindowLayout& layout,
                        const Topology& topology, const std::vector<int>& excluded, Window* sink) {
  const StagingLayout staging = staging_of(rank, layout, topology);
  std::vector<std::byte> head(layout.wanted);
  if (sink != nullptr) sink->initialise(0, head);
  reset_signals(head.data(), layout, excluded);
  std::byte** peers = WindowView(head.data(), layout, 0).peers();
  for (const int other : excluded) peers[other] = sink->data();
  for (int holder = 0; holder < layout.shape.ranks; ++holder) {
    if (!windows.by_rank[holder]) continue;
    peers[holder] = windows.by_rank[holder]->data();
    for (int index = 0; const int source : topology.sources_of(holder))
      peers[source] = peers[holder] + staging.relay_window(index++);
  }
  windows.by_rank[rank]->initialise(0, head);
  for (int index = 0; index < staging.relay_windows; ++index)
    windows.by_rank[rank]->initialise(staging.relay_window(index), head);
}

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

void write_epoch(Window& window, const WindowLayout& layout, const Placement& placement,
                 std::uint32_t epoch) {
  const std::vector<std::byte> table = placement.table();
  const EpochInfo epoch_info{epoch, table.empty() ? 0U : 1U};
  if (!table.empty()) window.initialise(layout.expert_map, table);
  window.initialise(offsetof(Control, epoch_info), std::as_bytes(std::span(&epoch_info, 1)));
}

}  // namespace tokenyard
