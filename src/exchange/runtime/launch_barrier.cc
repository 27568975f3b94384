#include "exchange/runtime/launch_barrier.h"

#include <cstdlib>

#include "exchange/protocol/mismatch.h"

namespace tokenyard {
namespace {

long hardware_connections() {
  static const char* const chosen = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return chosen != nullptr ? std::strtol(chosen, nullptr, 10) : 8;  // CUDA's default.
}

}  // namespace

LaunchBarrier::LaunchBarrier(const Connection& connection, const ExchangeConfig& config, Box box,
                             bool may_hold_sms, const Context& context)
    : connection_(connection), config_(config), box_(box) {
  const int neighbours = connection.at.neighbours;
  counts_ = config.device.is_cuda() && neighbours > 1 && !connection.timeline->capturing(context);
  // With launches that are not programmatic, ranks on their own streams have been seen to block each other
  // too.
  waits_ = counts_ && (!may_hold_sms || context.stream == nullptr || neighbours >= hardware_connections() ||
                       !connection.timeline->launches_early());
}

void LaunchBarrier::require_same_order(int other) const {
  const int own = connection_.at.rank;
  const auto lead = [&](Box box) { return progress(other).started[box] - progress(own).started[box]; };
  if (const Mismatch mismatch = order_mismatch(own, other, lead)) throw MismatchError(describe(mismatch));
}

template <class Reached>
void LaunchBarrier::await_neighbours(Reached reached) const {
  if (!waits_) return;
  std::vector<int> behind = connection_.windows.neighbours;
  for (Waiter waiter(config_.interrupt);; waiter.pause()) {
    std::erase_if(behind, [&](int rank) { return reached(progress(rank)); });
    // Once a kernel has stopped the exchange, none waits, and a rank that has been told why will not come.
    if (behind.empty() || load_acquire(connection_.at.report->stopped) != 0) return;
    for (const int rank : behind) require_same_order(rank);
    if (waiter.seconds() > config_.timeout)
      throw peer_timeout(connection_.at.rank, config_.timeout, behind, "a call on a shared GPU");
  }
}

void LaunchBarrier::before_start() const {
  const std::int64_t freed = progress(connection_.at.rank).started[box_] + 1 - config_.in_flight;
  await_neighbours([&](const Window::Progress& other) { return other.finished[box_] >= freed; });
}

std::int64_t LaunchBarrier::after_start() const {
  return counts_ ? ++progress(connection_.at.rank).started[box_] : 0;
}

void LaunchBarrier::before_finish(std::int64_t call) const {
  await_neighbours([&](const Window::Progress& other) { return other.started[box_] >= call; });
}

void LaunchBarrier::after_finish() const {
  if (counts_) ++progress(connection_.at.rank).finished[box_];
}

void LaunchBarrier::arrive_and_wait() const {
  before_finish(after_start());
  after_finish();
}

}  // namespace tokenyard
