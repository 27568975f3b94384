#include "exchange/membership/setup.h"

#include <functional>
#include <iostream>
#include <optional>
#include <sstream>
#include <utility>

#include "core/checks.h"
#include "exchange/layout/config.h"
#include "exchange/membership/window_contents.h"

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
              " placement ", placement.digest(), " excluded ", list_of(placement.excluded()),
              " TOKENYARD_WINDOWS '", chosen_windows(config.device), "' allow_mnnvl ",
              config.allow_mnnvl ? "True" : "False");
}

std::string describe_links(const ExchangeConfig& config, const Hosts& hosts, int count) {
  const std::string why = text(", because ", hosts.explain(), ".");
  const char* on_gpus = link_of(config) == GpuLink::kNccl ? "NCCL, the default link" : "NVSHMEM, as chosen";
  std::string said = count == 1 ? "One host, which needs no link" + why
                                : text(count, " hosts", why, " They are joined by ",
                                       config.device.is_cuda() ? on_gpus : "the group", ".");
  if (chosen_windows(config.device) == "host") said += " Windows are in pinned host memory, as chosen.";
  for (const std::string& fallback : hosts.fallbacks()) said += " " + fallback;
  return said;
}

void log_fallbacks(const ExchangeConfig& config, const Hosts& hosts) {
  for (const std::string& fallback : hosts.fallbacks()) {
    if (config.warn) {
      config.warn(fallback);
    } else {
      std::cerr << "tokenyard: " << fallback << '\n';
    }
  }
}

// `make_placement` checks the placement. It runs in a collective step, so that every rank hears of a bad one.
SetUp connect_ranks(Bootstrap& bootstrap, const ExchangeConfig& config,
                    const std::function<Placement()>& make_placement, std::shared_ptr<Timeline> timeline,
                    std::uint32_t epoch, const Interrupt& meanwhile = {}) {
  const int rank = bootstrap.rank();
  SetUp made{.connection = {.timeline = std::move(timeline)}};
  Members& members = made.members;
  Connection& connection = made.connection;
  Endpoint& at = connection.at;
  const Placement& placement = members.placement;
  const auto introduce = [&] {
    Shape shape = checked_shape(config, bootstrap.size());
    members.placement = make_placement();
    shape.physical_experts = placement.physical_experts();
    at.layout = layout_for(shape, config.device);
    return text(describe(config, placement), "\n",
                RankLocation::find(config.device, bootstrap.group().host, config.allow_mnnvl).write());
  };
  std::vector<std::string> descriptions = bootstrap.all_gather(introduce, meanwhile);
  members.setup = bootstrap.number();
  std::vector<RankLocation> where(bootstrap.size());
  for (const int other : bootstrap.present()) {
    std::string& description = descriptions[other];
    where[other] = RankLocation::read(description.substr(description.find('\n')));
    description.resize(description.find('\n'));
  }
  require_agreement(bootstrap, descriptions);
  Hosts hosts(std::move(where), bootstrap.present(), chosen_windows(config.device));
  Topology topology;

  const auto bytes = [&](int other) { return staging_of(other, at.layout, topology).bytes; };
  const auto prepare = [&](const Windows& windows) {
    initialise_windows(connection, config.device, windows, rank, topology, placement, epoch);
    if (!connection.timeline) connection.timeline = make_timeline(config.device);
  };
  std::optional<Windows> connected;
  while (!connected) {
    topology = hosts.topology();
    at.layout.shape.relayed = topology.hosts() > 1;
    at.layout = layout_for(at.layout.shape, config.device);
    connected = connect(bootstrap, config.device, hosts, bytes, prepare);
  }
  connection.windows = std::move(*connected);
  if (rank == bootstrap.present()[0]) log_fallbacks(config, hosts);
  for (int other = 0; other < bootstrap.size(); ++other) members.hosts.push_back(topology.host_of(other));
  members.links = describe_links(config, hosts, topology.hosts());
  connection.bytes = bytes(rank);
  at.rank = rank;
  connection.bind_window();
  at.report = &connection.timeline->report();
  at.timeout = config.timeout;
  at.local_experts = static_cast<int>(placement.by_rank()[rank].size());
  at.by_id = true;
  at.counted = config.counters;
  at.neighbours = static_cast<int>(connection.windows.neighbours.size());
  if (at.shape().relayed)
    connection.relay = std::make_unique<internode::Relay>(bootstrap, at, topology, config);
  return made;
}

}  // namespace

SetUp set_up(const RankGroup& group, const ExchangeConfig& config, const Interrupt& meanwhile) {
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

SetUp set_up_again(Bootstrap& bootstrap, const ExchangeConfig& config, const Placement& placement,
                   const Connection& last, std::uint32_t epoch) {
  SetUp made = connect_ranks(bootstrap, config, [&] { return placement; }, last.timeline, epoch);
  made.connection.at.status = last.at.status;
  return made;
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

}  // namespace tokenyard
