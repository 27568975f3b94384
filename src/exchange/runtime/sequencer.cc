#include "exchange/runtime/sequencer.h"

#include <atomic>
#include <cstdlib>

#include "core/checks.h"

namespace tokenyard {
namespace {

std::uint64_t next_id() {
  static std::atomic<std::uint64_t> made{0};
  return ++made;
}

}  // namespace

std::optional<int> Sequencer::default_sms() const {
  const auto lock = communicator_.lock();
  return chosen_sms();
}

void Sequencer::begin_epoch() {
  id_ = next_id();
  pending_ = {};
  fair_share_ = at().neighbours > 1 ? connection().timeline->share_of_sms(at().neighbours) : std::nullopt;
  // On a shared GPU, a late rank's other kernels may need more SMs together than those that wait leave free.
  const bool alone = at().neighbours == 1 && connection().windows.processes_on_device == 1;
  may_hold_sms_ = alone || std::getenv("TOKENYARD_HOLD_SMS") != nullptr;
}

void Sequencer::require_free_buffer(Box box) const {
  if (pending_[box] < config().in_flight) return;
  throw ValueError(text("in_flight is ", config().in_flight, ", and that many ",
                        box == kOutbox ? "dispatches" : "combines",
                        " are pending. Finish one first, or raise in_flight. If an error left one "
                        "unfinished, call recover() on every rank."));
}

bool Sequencer::finishes_in_another_graph(std::optional<std::uint64_t> first, const Context& context) const {
  const auto second = connection().timeline->capture(context);
  if (second == first) return false;
  if (!connection().relay) return second.has_value();
  throw ValueError(text("This call started ", first ? "in a graph" : "eagerly",
                        ", and across hosts both halves must be in one graph, or both be eager."));
}

void Sequencer::open(Steps& steps, const LaunchBarrier& /*barrier*/, const DispatchCall& call) {
  steps.open(call.at, call.info);
}

void Sequencer::open(Steps& steps, const LaunchBarrier& barrier, const CombineCall& call) {
  if (!call.source_weights) return steps.open(call.at, call.info);
  steps.share_weights(call, barrier.waits() ? WeightPhase::kPublish : WeightPhase::kBoth);
  barrier.arrive_and_wait();
  if (barrier.waits()) steps.share_weights(call, WeightPhase::kAwait);
}

}  // namespace tokenyard
