#include "exchange/sequencer.h"

#include <atomic>
#include <cstdlib>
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
      config_(std::move(config)),
      connection_(set_up(group_, config_)),
      findings_(connection_, config_),
      counters_(at().shape()) {
  begin_epoch();
}

void Sequencer::begin_epoch() {
  id_ = next_id();
  pending_ = {};
  fair_share_ = at().neighbours > 1 ? connection_.timeline->share_of_sms(at().neighbours) : std::nullopt;
  // On a shared GPU, a late rank's other kernels may need more SMs together than those that wait leave free.
  const bool alone = at().neighbours == 1 && connection_.windows.processes_on_device == 1;
  may_hold_sms_ = alone || std::getenv("TOKENYARD_HOLD_SMS") != nullptr;
}

std::unique_lock<std::mutex> Sequencer::lock_open() {
  std::unique_lock lock(mutex_);
  if (!connection_.timeline) throw ValueError("This Exchange is closed.");
  return lock;
}

void Sequencer::refuse_capture(const char* call, const Context& context) const {
  if (capturing(context)) throw ValueError(text(call, " waits for the GPU, so a graph cannot capture it."));
}

std::unique_lock<std::mutex> Sequencer::enter(const Context& context) {
  auto lock = lock_open();
  findings_.throw_if_stopped();
  require_sms(context.sms);
  return lock;
}

void Sequencer::require_free_buffer(Box box) const {
  if (pending_[box] < config_.in_flight) return;
  throw ValueError(text("in_flight is ", config_.in_flight, ", and that many ",
                        box == kOutbox ? "dispatches" : "combines",
                        " are pending. Finish one first, or raise in_flight."));
}

void Sequencer::open(Steps& steps, const Lockstep& /*lockstep*/, const DispatchCall& call) {
  steps.open(call.at, call.intent);
}

void Sequencer::open(Steps& steps, const Lockstep& lockstep, const CombineCall& call) {
  if (!call.weighed) return steps.open(call.at, call.intent);
  steps.weigh(call, lockstep.waits() ? Weighing::kPublish : Weighing::kBoth);
  lockstep.meet();
  if (lockstep.waits()) steps.weigh(call, Weighing::kAwait);
}

void Sequencer::drain(const Context& context) {
  connection_.timeline->mark(context);
  // NCCL may never get through what is queued behind a failure.
  const Interrupt or_stop = [this] {
    if (config_.interrupt) config_.interrupt();
    if (connection_.relay) findings_.throw_if_stopped();
  };
  connection_.timeline->drain(or_stop);
  findings_.throw_if_stopped();
}

void Sequencer::check(const Context& context) {
  const auto lock = enter(context);
  refuse_capture("check()", context);
  connection_.timeline->follow(context);
  drain(context);
  findings_.throw_mistakes(context);
}

void Sequencer::set_status(const Tensor& status) {
  const auto lock = lock_open();
  require_tensor("status", status, config_.device, {{"entries", 1}});
  require_dtype("status", status, {DType::kInt32});
  status_ = status;
  connection_.at.status = status.as<std::int32_t>();
}

Stats Sequencer::stats(bool reset, const Context& context) {
  const auto lock = lock_open();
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
  const auto lock = enter({});
  return connection_.relay ? connection_.relay->bytes_sent() : 0;
}

void Sequencer::close() {
  const std::scoped_lock lock(mutex_);
  connection_.relay.reset();
  connection_.timeline.reset();
  connection_.windows = {};
  connection_.sink.reset();
  group_ = {};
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
