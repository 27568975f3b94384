// Works out which ranks can share memory. Those that can are a host.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tokenyard/tensor.h"

namespace tokenyard {

// TOKENYARD_WINDOWS: "auto", "device" or "host". It is "auto" on the CPU.
std::string chosen_windows(Device device);

// What a rank tells the others about where it is.
struct RankLocation {
  std::optional<std::string> chosen;  // The host that the user has put it on.
  std::string machine;
  bool on_fabric = false;          // Whether its GPU has handles that work across machines.
  std::string gpu;                 // The same in every process. Empty on the CPU.
  std::set<std::string> in_reach;  // The GPUs whose memory it can map, its own included.
  bool host_windows = false;       // Whether its window is in pinned host memory.

  static RankLocation find(Device device, const std::optional<std::string>& chosen);
  static RankLocation read(const std::string& written);
  std::string write() const;

  // Whether it maps the other's window by a fabric handle, given that they are on one host.
  bool over_fabric(const RankLocation& other) const {
    return machine != other.machine && on_fabric && other.on_fabric;
  }
};

// A name for each rank's host.
std::vector<std::string> name_hosts(const std::vector<RankLocation>& ranks);

// Why the ranks are on the hosts that name_hosts() gives them, as a clause.
std::string explain_hosts(const std::vector<RankLocation>& ranks);

// Fills in what concerns a GPU.
void find_gpu(Device device, RankLocation& where);

}  // namespace tokenyard
