#include "transport/hosts.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <map>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "core/checks.h"

namespace tokenyard {

std::string chosen_windows(Device device) {
  const char* chosen = std::getenv("TOKENYARD_WINDOWS");
  const std::string name = chosen != nullptr ? chosen : "auto";
  if (name != "auto" && name != "device" && name != "host")
    throw ValueError(text("TOKENYARD_WINDOWS is '", name, "', but must be 'auto', 'device' or 'host'."));
  return device.is_cuda() ? name : "auto";
}

// Ranks that run under one kernel share a machine, whatever their containers are called, if they also share a
// network namespace. Handles pass over its sockets.
RankLocation RankLocation::find([[maybe_unused]] Device device, const std::optional<std::string>& chosen,
                                [[maybe_unused]] bool allow_mnnvl) {
  RankLocation where{.chosen = chosen};
  if (const char* named = std::getenv("TOKENYARD_HOST_ID"); named != nullptr && !chosen) where.chosen = named;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> where.machine;
  std::error_code ignored;
  where.machine += std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) find_gpu(device, allow_mnnvl, where);
#endif
  return where;
}

std::string RankLocation::write() const {
  std::string written =
      text(chosen.has_value(), " ", std::quoted(chosen.value_or("")), " ", std::quoted(machine), " ",
           std::quoted(gpu), " ", on_fabric, " ", std::quoted(domain));
  for (const std::string& other : out_of_reach) written += " " + other;
  return written;
}

RankLocation RankLocation::read(const std::string& written) {
  RankLocation where;
  bool has_chosen = false;
  std::string name;
  std::istringstream words(written);
  words >> has_chosen >> std::quoted(name) >> std::quoted(where.machine) >> std::quoted(where.gpu) >>
      where.on_fabric >> std::quoted(where.domain);
  if (has_chosen) where.chosen = name;
  where.out_of_reach = {std::istream_iterator<std::string>(words), {}};
  return where;
}

Hosts::Hosts(std::vector<RankLocation> where, std::vector<int> present, std::string windows)
    : where_(std::move(where)),
      present_(std::move(present)),
      windows_(std::move(windows)),
      paths_(where_.size(), windows_ == "host" ? Path::kHostWindows : Path::kPeerMapping) {
  if (windows_ == "host") return;
  choose_fabrics();
  for (auto faults = without_peer_access(); !faults.empty(); faults = without_peer_access())
    fall_back(faults);
}

// A machine takes part in a fabric only with all its ranks, and a fabric is of use only across machines.
void Hosts::choose_fabrics() {
  std::set<std::string> off_fabric;
  for (const int rank : present_) {
    const RankLocation& own = where_[rank];
    if (!own.on_fabric || (own.domain.empty() && !own.chosen)) off_fabric.insert(machine_of(rank));
  }
  std::map<std::string, std::set<std::string>> machines;
  for (const int rank : present_) {
    if (!off_fabric.contains(machine_of(rank))) paths_[rank] = Path::kFabric;
    machines[host_of(rank)].insert(where_[rank].machine);
  }
  for (const int rank : present_) {
    if (machines[host_of(rank)].size() == 1) paths_[rank] = Path::kPeerMapping;
  }
}

std::vector<LinkFault> Hosts::without_peer_access() const {
  std::vector<LinkFault> faults;
  for (const int rank : present_) {
    if (paths_[rank] > Path::kPeerMapping) continue;
    const auto other = std::ranges::find_if(present_, [&](int peer) {
      return where_[rank].out_of_reach.contains(where_[peer].gpu) && host_of(peer) == host_of(rank);
    });
    if (other != present_.end())
      faults.push_back({rank, text("the GPUs of ranks ", rank, " and ", *other, " have no peer access")});
  }
  return faults;
}

std::string Hosts::machine_of(int rank) const {
  const RankLocation& own = where_[rank];
  if (!own.chosen) return own.machine;
  return text(std::quoted(*own.chosen), own.gpu.empty() ? "" : own.machine);
}

std::string Hosts::host_of(int rank) const {
  const RankLocation& own = where_[rank];
  if (paths_[rank] == Path::kFabric) return own.chosen ? "chosen " + *own.chosen : "domain " + own.domain;
  return text("machine ", machine_of(rank), " ", paths_[rank] == Path::kNetwork ? own.gpu : "");
}

Topology Hosts::topology() const {
  std::vector<std::string> names;
  names.reserve(present_.size());
  for (const int rank : present_) names.push_back(host_of(rank));
  return {names, present_, static_cast<int>(where_.size())};
}

WindowMemory Hosts::memory(int rank) const {
  return paths_[rank] == Path::kHostWindows || windows_ == "host" ? WindowMemory::kHost
                                                                  : WindowMemory::kDevice;
}

void Hosts::fall_back(const std::vector<LinkFault>& faults) {
  std::map<std::string, Path> next_by_host;
  for (const LinkFault& fault : faults) {
    const Path failed = paths_[fault.rank];
    if (failed == Path::kNetwork) throw std::runtime_error(text("Set-up failed, because ", fault.what, "."));
    Path next = Path::kNetwork;
    const char* instead =
        "Each GPU of that machine counts as a host instead, and tokens cross the network. If peer access "
        "loses "
        "writes, set NCCL_P2P_DISABLE=1 too.";
    if (failed == Path::kFabric) {
      next = Path::kPeerMapping;
      instead =
          "Each machine of that NVLink domain counts as a host instead. Check IMEX with `nvidia-imex-ctl "
          "-N`.";
    } else if (failed == Path::kPeerMapping && windows_ == "auto") {
      next = Path::kHostWindows;
      instead = "That machine's windows are in pinned host memory instead. See `nvidia-smi topo -p2p w`.";
    }
    if (next_by_host.emplace(host_of(fault.rank), next).second)
      fallbacks_.push_back(text("A slower link is in use, because ", fault.what, ". ", instead));
  }
  for (const int rank : present_) {
    if (const auto next = next_by_host.find(host_of(rank)); next != next_by_host.end())
      paths_[rank] = next->second;
  }
}

std::string Hosts::explain() const {
  const auto any = [&](const auto& holds) { return std::ranges::any_of(present_, holds); };
  if (any([&](int rank) { return paths_[rank] == Path::kNetwork; }))
    return "some GPUs of one machine cannot share memory";
  if (any([&](int rank) { return where_[rank].chosen.has_value(); }))
    return "TOKENYARD_HOST_ID or the group names the hosts";
  if (!any([&](int rank) { return where_[rank].machine != where_[present_[0]].machine; }))
    return "the ranks share a kernel and a network namespace";
  if (any([&](int rank) { return paths_[rank] == Path::kFabric; }))
    return "the machines of an NVLink domain count as one";
  return "the ranks are on several machines, or in several network namespaces";
}

}  // namespace tokenyard
