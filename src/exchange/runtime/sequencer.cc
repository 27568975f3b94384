#include "exchange/runtime/sequencer.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "core/checks.h"

namespace tokenyard {
namespace {

std::uint64_t next_id() {
  static std::atomic<std::uint64_t> made{0};
  return ++made;
}

}  // namespace

Sequencer::Sequencer(RankGroup group, ExchangeConfig config)
    : group_(std::move(group)),
      config_(ending_waits_on_close(std::move(config))),
      connection_(set_up(group_, config_, watch_for_calls(group_, config_.device, {}))),
      origin_(connection_.setup),
      errors_(connection_, config_),
      counters_(at().shape()),
      stop_group_(group_, *this, *connection_.timeline, config_.device.is_cuda()) {
  begin_epoch();
}

ExchangeConfig Sequencer::ending_waits_on_close(ExchangeConfig config) {
  config.interrupt = [this, given = std::move(config.interrupt)] {
    try {
      if (given) given();
      if (closing_) throw ValueError("This Exchange was closed while the call was waiting.");
    } catch (...) {
      cut_short_ = closing_;
      throw;
    }
  };
  return config;
}

void Sequencer::begin_epoch() {
  id_ = next_id();
  pending_ = {};
  recovered_ = closed_by_peer_ = false;
  stop_group_.begin_epoch(connection_.placement.excluded());
  connection_.at.stop_request = &connection_.timeline->stop_request();
  if (connection_.relay) connection_.relay->watch(*at().stop_request);
  fair_share_ = at().neighbours > 1 ? connection_.timeline->share_of_sms(at().neighbours) : std::nullopt;
  // On a shared GPU, a late rank's other kernels may need more SMs together than those that wait leave free.
  const bool alone = at().neighbours == 1 && connection_.windows.processes_on_device == 1;
  may_hold_sms_ = alone || std::getenv("TOKENYARD_HOLD_SMS") != nullptr;
}

std::unique_lock<CallLock> Sequencer::lock_to_read() {
  std::unique_lock lock(mutex_);
  if (closing_) throw ValueError("This Exchange is closed.");
  return lock;
}

std::unique_lock<CallLock> Sequencer::lock_open() {
  auto lock = lock_to_read();
  mutex_.refuse_reentry();
  return lock;
}

bool Sequencer::finishes_in_another_graph(std::optional<std::uint64_t> first, const Context& context) const {
  const auto second = connection_.timeline->capture(context);
  if (second == first) return false;
  if (!connection_.relay) return second.has_value();
  throw ValueError(text("This call started ", first ? "in a graph" : "eagerly",
                        ", and across hosts both halves must be in one graph, or both be eager."));
}

void Sequencer::abandon(const std::exception_ptr& cause, const Context& context) {
  connection_.timeline->mark(context);
  stop_siblings(cause);
  errors_.abandon(cause, context);
}

void Sequencer::stop_siblings(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const PeerTimeout& error) {
    if (!stop_group_.stop_all(error)) return;
  } catch (...) {
    return;
  }
  // A peer that waits in another exchange would otherwise blame this rank too. On a GPU, the calls that are
  // queued there tell it.
  for (const auto& sibling : siblings()) {
    const std::unique_lock lock(sibling->mutex_, std::try_to_lock);
    if (sibling.get() == this || !lock || sibling->mutex_.reentered() || sibling->closing_) continue;
    if (!sibling->config_.device.is_cuda()) sibling->stop_for_sibling({});
  }
}

void Sequencer::stop_for_sibling(const Context& context) {
  const std::exception_ptr cause = stop_group_.cause();
  if (!cause || errors_.has_thrown()) return;
  if (capturing(context)) std::rethrow_exception(cause);
  connection_.timeline->follow(context);
  make_steps(config_.device, {.stream = context.stream}, config_.interrupt)
      ->stop(at(), at().stop_request->fault);
  connection_.timeline->mark(context);
  errors_.abandon(cause, context);
}

void Sequencer::throw_own_stop() {
  try {
    errors_.throw_if_stopped();
  } catch (...) {
    stop_siblings(std::current_exception());
    throw;
  }
}

void Sequencer::throw_if_stopped(const Context& context) {
  stop_for_sibling(context);
  throw_own_stop();
}

void Sequencer::refuse_capture(const char* call, const Context& context) const {
  if (capturing(context)) throw ValueError(text(call, " waits for the GPU, so a graph cannot capture it."));
}

std::unique_lock<CallLock> Sequencer::enter(const Context& context) {
  auto lock = lock_open();
  throw_if_stopped(context);
  require_sms(context.sms);
  return lock;
}

void Sequencer::require_free_buffer(Box box) const {
  if (pending_[box] < config_.in_flight) return;
  throw ValueError(text("in_flight is ", config_.in_flight, ", and that many ",
                        box == kOutbox ? "dispatches" : "combines",
                        " are pending. Finish one first, or raise in_flight."));
}

void Sequencer::open(Steps& steps, const LaunchBarrier& /*lockstep*/, const DispatchCall& call) {
  steps.open(call.at, call.info);
}

void Sequencer::open(Steps& steps, const LaunchBarrier& barrier, const CombineCall& call) {
  if (!call.source_weights) return steps.open(call.at, call.info);
  steps.share_weights(call, barrier.waits() ? WeightPhase::kPublish : WeightPhase::kBoth);
  barrier.arrive_and_wait();
  if (barrier.waits()) steps.share_weights(call, WeightPhase::kAwait);
}

void Sequencer::drain(const Context& context) {
  connection_.timeline->mark(context);
  // NCCL is slow to get through what is queued behind a failure.
  const Interrupt or_stop = [this] {
    config_.interrupt();
    if (connection_.relay) throw_own_stop();
  };
  connection_.timeline->drain(or_stop);
  throw_if_stopped(context);
}

void Sequencer::check(const Context& context) {
  const auto lock = lock_to_read();
  throw_if_stopped(context);
  refuse_capture("check()", context);
  connection_.timeline->follow(context);
  drain(context);
  errors_.throw_input_error(context);
}

void Sequencer::set_status(const Tensor& status) {
  const auto lock = lock_open();
  require_tensor("status", status, config_.device, {{"entries", 1}});
  require_dtype("status", status, {DType::kInt32});
  status_ = status;
  connection_.at.status = status.as<std::int32_t>();
}

Stats Sequencer::stats(bool reset, const Context& context) {
  const auto lock = lock_to_read();
  refuse_capture("stats()", context);
  connection_.timeline->follow(context);
  connection_.timeline->mark(context);
  connection_.timeline->drain(config_.interrupt);
  counters_.collect(connection_, context);
  Stats totals = counters_.totals();
  if (reset) counters_ = Counters(at().shape());
  return totals;
}

std::int64_t Sequencer::network_bytes() {
  const auto lock = lock_to_read();
  throw_own_stop();
  return connection_.relay ? connection_.relay->bytes_sent() : 0;
}

void Sequencer::set_sms(std::optional<int> sms) {
  require_sms(sms);
  const std::scoped_lock lock(mutex_);
  config_.sms = sms;
}

std::optional<int> Sequencer::default_sms() {
  const std::scoped_lock lock(mutex_);
  return chosen_sms();
}

}  // namespace tokenyard
