// Which ranks share a host, and which rank is the relay of a given source on each other host.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/rank_set.h"

namespace tokenyard {

// Hosts are numbered in the order of their first ranks. They may have any ranks, and any number of them.
class Topology {
 public:
  static constexpr int kNowhere = -1;  // The host of an excluded rank.

  Topology() = default;

  // From the name of the host of each rank that is `present`, of `size` in all.
  Topology(const std::vector<std::string>& names, const std::vector<int>& present, int size)
      : host_of_(size, kNowhere), index_of_(size) {
    std::map<std::string, int> numbers;
    for (auto name = names.begin(); const int rank : present) {
      const int host = host_of_[rank] = numbers.try_emplace(*name++, hosts()).first->second;
      if (host == hosts()) ranks_of_.emplace_back();
      index_of_[rank] = static_cast<int>(ranks_of_[host].size());
      ranks_of_[host].push_back(rank);
    }
  }

  int hosts() const { return static_cast<int>(ranks_of_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }

  // The rank of `host` that holds the window of `source` there: on its own host, `source` itself.
  int relay(int source, int host) const {
    return ranks_of_[host][index_of_[source] % ranks_of_[host].size()];
  }

  // The relays of `rank` on the other hosts, in order.
  std::vector<int> relays_of(int rank) const {
    std::vector<int> relays;
    for (int host = 0; host < hosts(); ++host) {
      if (host != host_of(rank)) relays.push_back(relay(rank, host));
    }
    return relays;
  }

  // The ranks of other hosts that `rank` relays.
  std::vector<int> sources_of(int rank) const {
    std::vector<int> sources;
    for (int source = 0; hosts() > 1 && source < std::ssize(host_of_); ++source) {
      if (source != rank && host_of(source) != kNowhere && relay(source, host_of(rank)) == rank)
        sources.push_back(source);
    }
    return sources;
  }

  // Which of the ranks that were `silent` on `host` are to blame. If a relay was silent, its sources are not:
  // they may have done nothing wrong.
  std::vector<int> at_fault(const RankSet& silent, int host) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(host_of_); ++rank) {
      if (silent.has(rank) && (host_of(rank) == host || !silent.has(relay(rank, host))))
        ranks.push_back(rank);
    }
    return ranks;
  }

 private:
  std::vector<int> host_of_;
  std::vector<int> index_of_;  // Among the ranks of its host.
  std::vector<std::vector<int>> ranks_of_;
};

}  // namespace tokenyard
