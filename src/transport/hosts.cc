#include "transport/hosts.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <sstream>

#include "core/checks.h"

namespace tokenyard {
namespace {

// The hosts, if all GPUs have peer access.
std::vector<std::string> name_places(const std::vector<RankLocation>& ranks) {
  const bool one_fabric = std::ranges::all_of(ranks, &RankLocation::on_fabric);
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const RankLocation& rank : ranks)
    names.push_back(rank.chosen.value_or(one_fabric ? "" : rank.machine));
  return names;
}

}  // namespace

std::string chosen_windows(Device device) {
  const char* chosen = std::getenv("TOKENYARD_WINDOWS");
  std::string name = chosen != nullptr ? chosen : "auto";
  if (name != "auto" && name != "device" && name != "host")
    throw ValueError(text("TOKENYARD_WINDOWS is '", name, "', but must be 'auto', 'device' or 'host'."));
  return device.is_cuda() ? name : "auto";
}

// Ranks that run under one kernel share a machine, whatever their containers are called, if they also share a
// network namespace. Handles pass over its sockets.
RankLocation RankLocation::find(Device device, const std::optional<std::string>& chosen) {
  RankLocation where{.chosen = chosen, .host_windows = chosen_windows(device) == "host"};
  if (const char* named = std::getenv("TOKENYARD_HOST_ID"); named != nullptr && !chosen) where.chosen = named;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> where.machine;
  std::error_code ignored;
  where.machine += std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) find_gpu(device, where);
#endif
  return where;
}

std::string RankLocation::write() const {
  std::string written = text(chosen.has_value(), " ", std::quoted(chosen.value_or("")), " ",
                             std::quoted(machine), " ", on_fabric, " ", host_windows, " ", std::quoted(gpu));
  for (const std::string& other : in_reach) written += " " + other;
  return written;
}

RankLocation RankLocation::read(const std::string& written) {
  RankLocation where;
  bool has_chosen = false;
  std::string name;
  std::istringstream words(written);
  words >> has_chosen >> std::quoted(name) >> std::quoted(where.machine) >> where.on_fabric >>
      where.host_windows >> std::quoted(where.gpu);
  if (has_chosen) where.chosen = name;
  where.in_reach = {std::istream_iterator<std::string>(words), {}};
  return where;
}

std::vector<std::string> name_hosts(const std::vector<RankLocation>& ranks) {
  std::vector<std::string> names = name_places(ranks);

  // If any two GPUs of a host cannot map each other's memory, each of its GPUs is a host of its own.
  std::set<std::string> split;
  for (std::size_t one = 0; one < ranks.size() && !ranks[one].gpu.empty() && !ranks[one].host_windows;
       ++one) {
    for (std::size_t other = 0; other < ranks.size(); ++other) {
      if (names[one] == names[other] && !ranks[one].over_fabric(ranks[other]) &&
          !ranks[one].in_reach.contains(ranks[other].gpu))
        split.insert(names[one]);
    }
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    if (split.contains(names[rank])) names[rank] += " " + ranks[rank].gpu;
  }
  return names;
}

std::string explain_hosts(const std::vector<RankLocation>& ranks) {
  if (name_hosts(ranks) != name_places(ranks)) {
    return "some GPUs of one machine cannot map each other's memory. Let every process see all its machine's "
           "GPUs, and look for peer access in `nvidia-smi topo -p2p r`";
  }
  if (std::ranges::any_of(ranks, [](const RankLocation& rank) { return rank.chosen.has_value(); }))
    return "TOKENYARD_HOST_ID or the group names the hosts";
  if (std::ranges::count(ranks, ranks[0].machine, &RankLocation::machine) == std::ssize(ranks))
    return "the ranks share a kernel and a network namespace";
  return std::ranges::all_of(ranks, &RankLocation::on_fabric)
             ? "every GPU has fabric handles. If they are in several NVLink domains, give each a "
               "TOKENYARD_HOST_ID"
             : "the ranks are on several machines, or in several network namespaces";
}

}  // namespace tokenyard
