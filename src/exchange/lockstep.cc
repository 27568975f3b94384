#include "exchange/lockstep.h"

#include <cstdlib>

namespace tokenyard {
namespace {

long hardware_connections() {
  static const char* const chosen = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return chosen != nullptr ? std::strtol(chosen, nullptr, 10) : 8;  // CUDA's default.
}

}  // namespace

Lockstep::Lockstep(const Connection& connection, const ExchangeConfig& config, const Context& context)
    : connection_(connection), config_(config) {
  const auto neighbours = std::ssize(connection.windows.neighbours);
  counts_ = config.device.is_cuda() && neighbours > 1 && !connection.timeline->capturing(context);
  waits_ = counts_ && (context.stream == nullptr || neighbours >= hardware_connections());
}

void Lockstep::begin_half() const {
  if (!waits_) return;
  const auto issued = [this](int rank) { return connection_.windows.by_rank[rank]->halves_issued.load(); };
  const int own = connection_.at.rank;
  std::vector<int> behind = connection_.windows.neighbours;
  for (Waiter waiter(config_.interrupt);; waiter.pause()) {
    std::erase_if(behind, [&](int rank) { return issued(rank) >= issued(own); });
    if (behind.empty()) return;
    if (waiter.seconds() > config_.timeout)
      throw peer_timeout(own, config_.timeout, behind, "a call on a shared GPU");
  }
}

void Lockstep::end_half() const {
  if (counts_) ++connection_.windows.by_rank[connection_.at.rank]->halves_issued;
}

}  // namespace tokenyard
