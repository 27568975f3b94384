// Three steps: decide how many copies each expert has, deal them to the ranks, then swap pairs of copies for
// as long as that relieves the busiest rank.
#include "tokenyard/balance.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <queue>
#include <tuple>
#include <utility>

#include "core/checks.h"
#include "placement/partition.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// They bound the time. A swap must gain this fraction of the busiest rank's load.
constexpr double kLeastGain = 1e-4;
constexpr int kSwapsPerRank = 64;

struct Demand {
  std::vector<int> copies;
  std::vector<double> share;  // Of each copy.
};

Demand replicate(std::span<const double> loads, int ranks, std::int64_t extra) {
  const double largest = std::ranges::max(loads);
  const auto load = [&](int expert) { return largest > 0 ? loads[expert] / largest : 0; };
  Demand demand{std::vector<int>(loads.size(), 1), {}};
  // The largest share, then the fewest copies, then the lowest id.
  std::priority_queue<std::tuple<double, int, int>> busiest;
  for (int expert = 0; expert < std::ssize(loads); ++expert) busiest.emplace(load(expert), -1, -expert);
  for (; extra > 0; --extra) {
    const int expert = -std::get<2>(busiest.top());
    busiest.pop();
    const int copies = ++demand.copies[expert];
    if (copies < ranks) busiest.emplace(load(expert) / copies, -copies, -expert);
  }
  for (int expert = 0; expert < std::ssize(loads); ++expert)
    demand.share.push_back(load(expert) / demand.copies[expert]);
  return demand;
}

std::vector<int> counting(std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

class Table {
 public:
  // `hosts` are numbered below the number of ranks.
  Table(const Demand& demand, std::vector<int> places, std::vector<int> hosts)
      : demand_(&demand),
        free_(std::move(places)),
        hosts_(std::move(hosts)),
        load_(free_.size()),
        held_(free_.size()),
        holders_(demand.copies.size()) {}

  // Each copy goes to the host with the fewest of that expert, and there to the idlest rank. That can leave
  // room only on ranks that hold the expert already. Filling the `emptiest_first` never does.
  bool deal(bool emptiest_first) {
    std::vector<int> order = counting(holders_.size());
    std::ranges::stable_sort(order, std::greater(), [&](int expert) {
      return std::pair(demand_->copies[expert] > 1, demand_->share[expert]);
    });
    return std::ranges::all_of(order, [&](int expert) { return deal_copies(expert, emptiest_first); });
  }

  // Returns false if no swap helps.
  bool relieve_busiest() {
    std::vector<int> ranks = counting(load_.size());
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return load_[rank]; });
    const int busiest = ranks.back();
    ranks.pop_back();
    return std::ranges::any_of(ranks, [&](int rank) { return swap_best_pair(busiest, rank); });
  }

  std::vector<std::vector<int>> placement() && {
    for (std::vector<int>& experts : held_) std::ranges::sort(experts);
    return std::move(held_);
  }

 private:
  bool deal_copies(int expert, bool emptiest_first) {
    std::vector<int> on_host(free_.size());
    std::vector<int> open = counting(free_.size());
    std::erase_if(open, [&](int rank) { return free_[rank] == 0; });
    if (std::ssize(open) < demand_->copies[expert]) return false;
    for (int copy = 0; copy < demand_->copies[expert]; ++copy) {
      const auto best = std::ranges::min_element(open, {}, [&](int rank) {
        return std::tuple(emptiest_first ? -free_[rank] : 0, on_host[hosts_[rank]], load_[rank],
                          -free_[rank]);
      });
      ++on_host[hosts_[*best]];
      put(expert, *best);
      open.erase(best);
    }
    return true;
  }

  // The nearer the load that changes hands is to half the gap, the better.
  bool swap_best_pair(int high, int low) {
    const auto share = [&](int expert) { return demand_->share[expert]; };
    const double gap = load_[high] - load_[low];
    double best = kLeastGain * load_[high];
    if (gap / 2 <= best) return false;
    const std::vector<int> offers = movable(low, high);
    std::optional<std::pair<int, int>> chosen;
    for (const int given : movable(high, low)) {
      const auto above = std::ranges::lower_bound(offers, share(given) - gap / 2, {}, share) - offers.begin();
      for (const auto index : {above - 1, above}) {
        if (index < 0 || index >= std::ssize(offers)) continue;
        const double moved = share(given) - share(offers[index]);
        if (std::min(moved, gap - moved) <= best) continue;
        best = std::min(moved, gap - moved);
        chosen = {given, offers[index]};
      }
    }
    if (!chosen) return false;
    move(chosen->first, high, low);
    move(chosen->second, low, high);
    return true;
  }

  // The experts that `from` could give to `to` and leave no less spread over the hosts, by rising share.
  std::vector<int> movable(int from, int to) const {
    std::vector<int> experts = held_[from];
    std::erase_if(experts, [&](int expert) {
      const std::vector<int>& holders = holders_[expert];
      const auto beside = [&](int rank) {
        return std::ranges::count(holders, hosts_[rank], [&](int holder) { return hosts_[holder]; });
      };
      return std::ranges::count(holders, to) > 0 ||
             (hosts_[from] != hosts_[to] && beside(to) >= beside(from));
    });
    std::ranges::stable_sort(experts, {}, [&](int expert) { return demand_->share[expert]; });
    return experts;
  }

  void put(int expert, int rank) {
    held_[rank].push_back(expert);
    holders_[expert].push_back(rank);
    load_[rank] += demand_->share[expert];
    --free_[rank];
  }

  void move(int expert, int from, int to) {
    std::erase(held_[from], expert);
    std::erase(holders_[expert], from);
    load_[from] -= demand_->share[expert];
    ++free_[from];
    put(expert, to);
  }

  const Demand* demand_;
  std::vector<int> free_;  // By rank, like the next three.
  std::vector<int> hosts_;
  std::vector<double> load_;
  std::vector<std::vector<int>> held_;
  std::vector<std::vector<int>> holders_;  // By expert.
};

void check_balance(std::span<const double> loads, int ranks, const BalanceOptions& options) {
  require_range("the number of loads", std::ssize(loads), 1, kMaxExperts);
  require_range("ranks", ranks, 1, kMaxRanks);
  for (int expert = 0; expert < std::ssize(loads); ++expert) {
    if (std::isfinite(loads[expert]) && loads[expert] >= 0) continue;
    throw ValueError(text("loads[", expert, "] is ", loads[expert], ", but must be finite and at least 0."));
  }
  const int experts = static_cast<int>(loads.size());
  require_range("spare", options.spare, 0, kMaxExperts);
  require_range("spare, given that a rank holds an expert only once,", options.spare, 0,
                experts - ExpertPartition(experts, ranks).most());
  require_range("the number of loads + ranks × spare", experts + ranks * options.spare, 1, kMaxExperts);
  if (!options.hosts.empty() && std::ssize(options.hosts) != ranks) {
    throw ValueError(text("hosts has ", options.hosts.size(), " entries, but must have one for each of the ",
                          ranks, " ranks."));
  }
}

}  // namespace

std::vector<std::vector<int>> balance(std::span<const double> loads, int ranks,
                                      const BalanceOptions& options) {
  check_balance(loads, ranks, options);
  const ExpertPartition usual(static_cast<int>(loads.size()), ranks);
  std::vector<int> places(ranks);
  std::vector<int> hosts(ranks);
  std::map<int, int> first_of_host;
  for (int rank = 0; rank < ranks; ++rank) {
    places[rank] = usual.count(rank) + static_cast<int>(options.spare);
    if (!options.hosts.empty())
      hosts[rank] = first_of_host.try_emplace(options.hosts[rank], rank).first->second;
  }

  const Demand demand = replicate(loads, ranks, ranks * options.spare);
  Table table(demand, places, hosts);
  if (!table.deal(false)) {
    table = Table(demand, places, hosts);
    table.deal(true);
  }
  for (int swaps = 0; swaps < kSwapsPerRank * ranks; ++swaps) {
    if (!table.relieve_busiest()) break;
  }
  return std::move(table).placement();
}

}  // namespace tokenyard
