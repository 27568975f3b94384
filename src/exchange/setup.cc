#include "exchange/setup.h"

#include <algorithm>
#include <sstream>

#include "core/checks.h"
#include "exchange/arguments.h"
#include "exchange/sequencing.h"

namespace tokenyard {
namespace {

std::string describe(const ExchangeConfig& config) {
  return text("num_experts ", config.num_experts, " top_k ", config.top_k, " hidden ", config.hidden,
              " max_tokens ", config.max_tokens, " in_flight ", config.in_flight, " on_overflow ",
              config.on_overflow == OnOverflow::kDrop ? "'drop'" : "'raise'", " invariant ",
              config.invariant ? "True" : "False", " device ", config.device.is_cuda() ? "cuda" : "cpu",
              " link ", link_of(config) == GpuLink::kNccl ? "'nccl'" : "'nvshmem'");
}

void require_agreement(const std::vector<std::string>& descriptions) {
  for (std::size_t rank = 1; rank < descriptions.size(); ++rank) {
    std::istringstream first(descriptions[0]);
    std::istringstream other(descriptions[rank]);
    std::string name, expected, found;
    while (first >> name >> expected && other >> name >> found) {
      if (found == expected) continue;
      throw ValueError(text(name, " is ", expected, " on rank 0 and ", found, " on rank ", rank,
                            ", but must be the same on every rank."));
    }
  }
}

std::string describe_links(const ExchangeConfig& config, const std::vector<Whereabouts>& where, int hosts) {
  const std::string why = text(", because ", explain_hosts(where), ".");
  if (hosts == 1) return "One host, which needs no link" + why;
  const char* on_gpus = link_of(config) == GpuLink::kNccl ? "NCCL, the default link" : "NVSHMEM, as chosen";
  return text(hosts, " hosts", why, " They are joined by ", config.device.is_cuda() ? on_gpus : "the group",
              ".");
}

Depot depot_of(int rank, const WindowLayout& layout, const Topology& topology) {
  return {layout, topology.hosts() - 1, static_cast<int>(topology.sources_of(rank).size())};
}

// Sets up the window and the mirrors of `rank` as they are before the first call.
void initialise_windows(const Windows& windows, int rank, const WindowLayout& layout,
                        const Topology& topology) {
  const Depot depot = depot_of(rank, layout, topology);
  std::vector<std::byte> head(layout.tokens);
  reset_signals(head.data(), layout);
  std::byte** peers = WindowView(head.data(), layout, 0).peers();
  for (int holder = 0; holder < layout.shape.ranks; ++holder) {
    if (!windows.by_rank[holder]) continue;
    peers[holder] = windows.by_rank[holder]->data();
    for (int mirror = 0; const int source : topology.sources_of(holder))
      peers[source] = peers[holder] + depot.mirror(mirror++);
  }
  windows.by_rank[rank]->initialise(0, head);
  for (int mirror = 0; mirror < depot.mirrors; ++mirror)
    windows.by_rank[rank]->initialise(depot.mirror(mirror), head);
}

void initialise_tables(Window& window, int rank, const WindowLayout& layout, const Topology& topology) {
  const int own = topology.host_of(rank);
  std::vector<std::int16_t> tables;
  const auto add = [&](int value) { tables.push_back(static_cast<std::int16_t>(value)); };
  for (int other = 0; other < layout.shape.ranks; ++other) {
    const int host = topology.host_of(other);
    add(host == own ? -1 : host - (host > own ? 1 : 0));
  }
  std::ranges::for_each(topology.relays_of(rank), add);
  std::ranges::for_each(topology.sources_of(rank), add);
  window.initialise(depot_of(rank, layout, topology).remote_of, std::as_bytes(std::span(tables)));
}

}  // namespace

Connection set_up(const RankGroup& group, const ExchangeConfig& config) {
  Bootstrap bootstrap(group, config.timeout, config.interrupt);
  Connection connection;
  Endpoint& at = connection.at;
  std::vector<std::string> descriptions = bootstrap.all_gather([&] {
    at.layout = layout_for(checked_shape(config, group.size), config.device);
    return text(describe(config), "\n", Whereabouts::find(config.device, group.host).write());
  });
  std::vector<Whereabouts> where;
  for (std::string& description : descriptions) {
    where.push_back(Whereabouts::read(description.substr(description.find('\n'))));
    description.resize(description.find('\n'));
  }
  require_agreement(descriptions);
  const Topology topology(name_hosts(where));
  const bool relayed = at.layout.shape.relayed = topology.hosts() > 1;

  const auto bytes = [&](int rank) { return depot_of(rank, at.layout, topology).bytes; };
  connection.windows = connect(bootstrap, config.device, where, topology, bytes, [&](const Windows& windows) {
    initialise_windows(windows, group.rank, at.layout, topology);
    if (relayed) initialise_tables(*windows.by_rank[group.rank], group.rank, at.layout, topology);
    connection.timeline = make_timeline(config.device);
  });
  for (int rank = 0; rank < group.size; ++rank) connection.hosts.push_back(topology.host_of(rank));
  connection.links = describe_links(config, where, topology.hosts());
  connection.bytes = bytes(group.rank);
  at.rank = group.rank;
  at.window = connection.windows.by_rank[group.rank]->data();
  at.report = &connection.timeline->report();
  at.ticket = &at.own().control().ticket;
  at.timeout = config.timeout;
  at.neighbours = static_cast<int>(connection.windows.neighbours.size());
  if (relayed) connection.relay = std::make_unique<relay::Relay>(bootstrap, at, topology, config);
  return connection;
}

}  // namespace tokenyard
