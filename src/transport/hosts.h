// Works out which ranks can share memory, and how. Those that can are a host.
//
// Each host starts with the best path that it might have. connect() tries that, and a host whose path fails
// falls back to the next. Every rank hears of the same faults, so all reach the same answer.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tokenyard/tensor.h"
#include "transport/topology.h"
#include "transport/window.h"

namespace tokenyard {

// TOKENYARD_WINDOWS: "auto", "device" or "host". It is "auto" on the CPU.
std::string chosen_windows(Device device);

// What a rank tells the others about where it is.
struct RankLocation {
  std::optional<std::string> chosen;  // The host that the user has put it on.
  std::string machine;
  std::string gpu;         // The same in every process. Empty on the CPU.
  bool on_fabric = false;  // Whether its GPU has handles that work across machines.
  std::string domain;      // Its NVLink domain, if it is on a fabric and the driver names one.
  std::set<std::string>
      out_of_reach;  // GPUs that it sees and cannot map. It may well map those it cannot see.

  static RankLocation find(Device device, const std::optional<std::string>& chosen, bool allow_mnnvl);
  static RankLocation read(const std::string& written);
  std::string write() const;
};

// Fills in what concerns a GPU.
void find_gpu(Device device, bool allow_mnnvl, RankLocation& where);

// Why `rank` cannot use a window of its host.
struct LinkFault {
  int rank = 0;
  std::string what;  // A clause.
};

class Hosts {
 public:
  // `where` has an entry for each rank, which counts only if it is `present`. `windows` is chosen_windows().
  Hosts(std::vector<RankLocation> where, std::vector<int> present, std::string windows);

  Topology topology() const;
  const RankLocation& where(int rank) const { return where_[rank]; }
  WindowMemory memory(int rank) const;

  // Gives the host of each fault its next best path. Throws if there is none.
  void fall_back(const std::vector<LinkFault>& faults);

  // Whether a rank that cannot make its window should fall back, rather than throw.
  bool has_other_memory(int rank) const { return memory(rank) == WindowMemory::kHost && windows_ == "auto"; }

  // Why the ranks are on these hosts, as a clause.
  std::string explain() const;

  // For each time that a host fell back: why, and to what.
  const std::vector<std::string>& fallbacks() const { return fallbacks_; }

 private:
  // How a rank reaches the other GPUs of its machine or NVLink domain, from best to worst.
  enum class Path : char { kFabric, kPeerMapping, kHostWindows, kNetwork };

  std::string host_of(int rank) const;
  std::string machine_of(int rank) const;
  void choose_fabrics();
  std::vector<LinkFault> without_peer_access() const;

  std::vector<RankLocation> where_;
  std::vector<int> present_;
  std::string windows_;
  std::vector<Path> paths_;
  std::vector<std::string> fallbacks_;
};

}  // namespace tokenyard
