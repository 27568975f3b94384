#include "exchange/membership/setup.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <sstream>
#include <utility>

#include "core/checks.h"
#include "exchange/layout/config.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard {
namespace {

std::string list_of(const std::vector<int>& ranks) {
  std::string listed;
  for (const int rank : ranks) listed += text(listed.empty() ? "" : ",", rank);
  return "[" + listed + "]";
}

std::string describe(const ExchangeConfig& config, const Placement& placement) {
  return text("num_experts ", config.num_experts, " top_k ", config.top_k, " hidden ", config.hidden,
              " max_tokens ", config.max_tokens, " in_flight ", config.in_flight, " on_overflow ",
              config.on_overflow == OnOverflow::kDrop ? "'drop'" : "'raise'", " invariant ",
              config.invariant ? "True" : "False", " device ", config.device.is_cuda() ? "cuda" : "cpu",
              " link ", link_of(config) == GpuLink::kNccl ? "'nccl'" : "'nvshmem'", " training ",
              config.training ? "True" : "False", " counters ", config.counters ? "True" : "False",
              " placement ", placement.digest(), " excluded ", list_of(placement.excluded()));
}

std::string describe_links(const ExchangeConfig& config, const std::vector<RankLocation>& where, int hosts) {
  const std::string why = text(", because ", explain_hosts(where), ".");
  if (hosts == 1) return "One host, which needs no link" + why;
  const char* on_gpus = link_of(config) == GpuLink::kNccl ? "NCCL, the default link" : "NVSHMEM, as chosen";
  return text(hosts, " hosts", why, " They are joined by ", config.device.is_cuda() ? on_gpus : "the group",
              ".");
}

StagingLayout staging_of(int rank, const WindowLayout& layout, const Topology& topology) {
  return {layout, topology.hosts() - 1, static_cast<int>(topology.sources_of(rank).size())};
}

// Sets up the window and the relay windows of `rank` as they are before the first call.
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

// `make_placement` checks the placement. It runs in a collective step, so that every rank hears of a bad one.
Connection connect_ranks(Bootstrap& bootstrap, const ExchangeConfig& config,
                         const std::function<Placement()>& make_placement, std::shared_ptr<Timeline> timeline,
                         std::uint32_t epoch, const Interrupt& meanwhile = {}) {
  const int rank = bootstrap.rank();
  Connection connection{.timeline = std::move(timeline)};
  Endpoint& at = connection.at;
  const Placement& placement = connection.placement;
  const auto introduce = [&] {
    Shape shape = checked_shape(config, bootstrap.size());
    connection.placement = make_placement();
    shape.physical_experts = placement.physical_experts();
    at.layout = layout_for(shape, config.device);
    return text(describe(config, placement), "\n",
                RankLocation::find(config.device, bootstrap.group().host).write());
  };
  std::vector<std::string> descriptions = bootstrap.all_gather(introduce, meanwhile);
  connection.setup = bootstrap.number();
  std::vector<RankLocation> where(bootstrap.size()), of_present;
  for (const int other : bootstrap.present()) {
    std::string& description = descriptions[other];
    of_present.push_back(where[other] = RankLocation::read(description.substr(description.find('\n'))));
    description.resize(description.find('\n'));
  }
  require_agreement(bootstrap, descriptions);
  const Topology topology(name_hosts(of_present), bootstrap.present(), bootstrap.size());
  const bool relayed = at.layout.shape.relayed = topology.hosts() > 1;

  const auto bytes = [&](int other) { return staging_of(other, at.layout, topology).bytes; };
  connection.windows = connect(bootstrap, config.device, where, topology, bytes, [&](const Windows& windows) {
    if (!placement.excluded().empty())
      connection.sink = make_window(config.device, at.layout.first_rows, nullptr);
    initialise_windows(windows, rank, at.layout, topology, placement.excluded(), connection.sink.get());
    write_epoch(*windows.by_rank[rank], at.layout, placement, epoch);
    if (relayed) initialise_tables(*windows.by_rank[rank], rank, at.layout, topology);
    if (!connection.timeline) connection.timeline = make_timeline(config.device);
  });
  for (int other = 0; other < bootstrap.size(); ++other) connection.hosts.push_back(topology.host_of(other));
  connection.links = describe_links(config, of_present, topology.hosts());
  connection.bytes = bytes(rank);
  at.rank = rank;
  connection.bind_window();
  at.report = &connection.timeline->report();
  at.timeout = config.timeout;
  at.local_experts = static_cast<int>(placement.by_rank()[rank].size());
  at.by_id = true;
  at.counted = config.counters;
  at.neighbours = static_cast<int>(connection.windows.neighbours.size());
  if (relayed) connection.relay = std::make_unique<internode::Relay>(bootstrap, at, topology, config);
  return connection;
}

}  // namespace

void Connection::bind_window() {
  at.window = window().private_data();
  at.state = &at.own().control().state;
}

Connection set_up(const RankGroup& group, const ExchangeConfig& config, const Interrupt& meanwhile) {
  // A bad entry is refused in the first step, where the peers hear of it.
  std::vector<int> absent = config.excluded;
  std::erase(absent, group.rank);
  Bootstrap bootstrap(group, kMakingAnExchange, config.timeout, config.interrupt, absent);
  const auto placement = [&] {
    for (const int rank : config.excluded) {
      require_range("each of excluded", rank, 0, group.size - 1);
      if (rank == group.rank) throw ValueError(text("excluded has ", rank, ", which is this rank."));
    }
    const auto experts = static_cast<int>(config.num_experts);
    if (config.placement) return Placement(experts, group.size, config.placement, bootstrap.excluded());
    return Placement(experts, group.size, std::nullopt).without(bootstrap.excluded());
  };
  return connect_ranks(bootstrap, config, placement, nullptr, kFirstEpoch, meanwhile);
}

Connection set_up_again(Bootstrap& bootstrap, const ExchangeConfig& config, const Placement& placement,
                        const Connection& last, std::uint32_t epoch) {
  Connection connection = connect_ranks(bootstrap, config, [&] { return placement; }, last.timeline, epoch);
  connection.at.status = last.at.status;
  return connection;
}

void require_agreement(const Bootstrap& bootstrap, const std::vector<std::string>& descriptions) {
  const int leader = bootstrap.present()[0];
  for (const int rank : bootstrap.present()) {
    std::istringstream first(descriptions[leader]);
    std::istringstream other(descriptions[rank]);
    std::string name, expected, found;
    while (first >> name >> expected && other >> name >> found) {
      if (found == expected) continue;
      throw ValueError(text(name, " is ", expected, " on rank ", leader, " and ", found, " on rank ", rank,
                            ", but must be the same on every rank."));
    }
  }
}

void write_epoch(Window& window, const WindowLayout& layout, const Placement& placement,
                 std::uint32_t epoch) {
  const std::vector<std::byte> table = placement.table();
  const EpochInfo epoch_info{epoch, table.empty() ? 0U : 1U};
  if (!table.empty()) window.initialise(layout.expert_map, table);
  window.initialise(offsetof(Control, epoch_info), std::as_bytes(std::span(&epoch_info, 1)));
}

}  // namespace tokenyard
