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

// Ranks that run under one kernel share a machine, whatever their containers are called, if they also share a
// network namespace. Handles pass over its sockets.
Whereabouts Whereabouts::find([[maybe_unused]] Device device, const std::optional<std::string>& chosen) {
  Whereabouts where{.chosen = chosen};
  if (const char* named = std::getenv("TOKENYARD_HOST_ID"); named != nullptr && !chosen) where.chosen = named;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> where.machine;
  std::error_code ignored;
  where.machine += std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) find_gpu(device, where);
#endif
  return where;
}

std::string Whereabouts::write() const {
  std::string written = text(chosen.has_value(), " ", std::quoted(chosen.value_or("")), " ",
                             std::quoted(machine), " ", on_fabric, " ", std::quoted(gpu));
  for (const std::string& other : in_reach) written += " " + other;
  return written;
}

Whereabouts Whereabouts::read(const std::string& written) {
  Whereabouts where;
  bool has_chosen = false;
  std::string name;
  std::istringstream words(written);
  words >> has_chosen >> std::quoted(name) >> std::quoted(where.machine) >> where.on_fabric >>
      std::quoted(where.gpu);
  if (has_chosen) where.chosen = name;
  where.in_reach = {std::istream_iterator<std::string>(words), {}};
  return where;
}

std::vector<std::string> name_hosts(const std::vector<Whereabouts>& ranks) {
  const bool one_fabric = std::ranges::all_of(ranks, &Whereabouts::on_fabric);
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const Whereabouts& rank : ranks) names.push_back(rank.chosen.value_or(one_fabric ? "" : rank.machine));

  // If any two GPUs of a host cannot map each other's memory, each of its GPUs is a host of its own.
  std::set<std::string> split;
  for (std::size_t one = 0; one < ranks.size() && !ranks[one].gpu.empty(); ++one) {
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

}  // namespace tokenyard
