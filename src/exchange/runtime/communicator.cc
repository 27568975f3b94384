#include "exchange/runtime/communicator.h"

#include <utility>

#include "core/checks.h"
#include "core/deferred_errors.h"

namespace tokenyard {

Communicator::Communicator(ExchangeConfig config)
    : config_(ending_waits_on_close(std::move(config))),
      errors_(connection_, config_),
      graphs_(connection_, config_.device) {}

ExchangeConfig Communicator::ending_waits_on_close(ExchangeConfig config) {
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

Communicator::Lock Communicator::lock_to_read() {
  Lock held = lock();
  if (closing_) throw ValueError("This Exchange is closed.");
  return held;
}

Communicator::Lock Communicator::lock_open() {
  Lock held = lock_to_read();
  lock_->refuse_reentry();
  return held;
}

Communicator::Lock Communicator::enter(const Context& context) {
  Lock held = lock_open();
  throw_if_stopped(context);
  require_sms(context.sms);
  return held;
}

void Communicator::check(const Context& context) {
  const Lock held = lock_to_read();
  throw_if_stopped(context);
  refuse_capture("check()", context);
  timeline().follow(context);
  drain(context);
  errors_.throw_input_error(context);
}

void Communicator::set_status(const Tensor& status) {
  const Lock held = lock_open();
  require_tensor("status", status, config_.device, {{"entries", 1}});
  require_dtype("status", status, {DType::kInt32});
  status_ = status;
  connection_.at.status = status.as<std::int32_t>();
}

Stats Communicator::stats(bool reset, const Context& context) {
  const Lock held = lock_to_read();
  refuse_capture("stats()", context);
  wait_for_all_calls(context);
  collect_counters(context);
  Stats totals = counters_.totals();
  if (reset) counters_.reset(at().shape());
  return totals;
}

std::int64_t Communicator::network_bytes() {
  const Lock held = lock_to_read();
  throw_own_stop();
  return connection_.relay ? connection_.relay->bytes_sent() : 0;
}

void Communicator::set_sms(std::optional<int> sms) {
  require_sms(sms);
  const Lock held = lock();
  config_.sms = sms;
}

void Communicator::refuse_capture(const char* call, const Context& context) const {
  if (capturing(context)) throw ValueError(text(call, " waits for the GPU, so a graph cannot capture it."));
}

void Communicator::join_capture(const Context& context) {
  graphs_.join_capture(stop_group_->owner(), status_, lock_, context);
}

void Communicator::drain(const Context& context) {
  timeline().mark(context);
  // NCCL is slow to get through what is queued behind a failure.
  const Interrupt or_stop = [this] {
    config_.interrupt();
    if (connection_.relay) throw_own_stop();
  };
  timeline().drain(or_stop);
  throw_if_stopped(context);
}

// It cannot hang, since every wait in those calls has a deadline.
void Communicator::wait_for_all_calls(const Context& context) {
  Timeline& calls = timeline();
  calls.follow(context);
  calls.mark(context);
  calls.drain(config_.interrupt);
}

void Communicator::connect(const RankGroup& group, Connection first) {
  connection_ = std::move(first);
  // This allocates them. Doing so later could wait for a kernel that is waiting for this rank.
  device_errors(config_.device);
  counters_.reset(at().shape());
  stop_group_ = std::make_unique<StopGroup>(group, *this, timeline(), config_.device.is_cuda());
}

void Communicator::begin_epoch(const Placement& placement) {
  counters_.set_local_experts(placement.by_rank()[at().rank]);
  stop_group_->begin_epoch(placement.excluded());
  connection_.at.stop_request = &timeline().stop_request();
  if (connection_.relay) connection_.relay->watch(*at().stop_request);
}

void Communicator::retire_connection(const std::vector<int>& excluded, const Context& context) {
  collect_counters(context);
  connection_.relay.reset();
  at().report->stopped = 0;
  config_.excluded = excluded;
}

void Communicator::replace_connection(Connection fresh, bool same_groups) {
  if (!at().shape().relayed && !fresh.relay && same_groups) {
    fresh.window().take_private_address(connection_.window());
    fresh.private_state().take_private_address(connection_.private_state());
    fresh.bind_window();
  } else {
    graphs_.make_stale();
  }
  connection_ = std::move(fresh);
}

std::vector<std::exception_ptr> Communicator::disconnect() {
  std::vector<std::exception_ptr> errors;
  if (cut_short_) stop_group_->end_waits();
  timeline().finish();
  while (auto error = take_uncollected()) errors.push_back(std::move(error));
  stop_group_->leave();
  connection_.relay.reset();
  StopRequest& request = timeline().stop_request();
  request.status_is_gone = !status_.owner;
  at().report->stopped = 0;
  store_release(request.closed, 1U);
  graphs_.make_stale();
  // Stale graphs share the timeline. If one is replayed, the process-wide check() says so.
  if (connection_.timeline.use_count() > 1) {
    watch_errors([left = std::weak_ptr(connection_.timeline)] {
      const auto kept = left.lock();
      if (const auto error = kept ? take_stale_replay(*kept) : nullptr) std::rethrow_exception(error);
      return kept != nullptr;
    });
  }
  timeline().close();
  connection_.timeline.reset();
  connection_.windows = {};
  connection_.private_memory.reset();
  connection_.sink.reset();
  return errors;
}

}  // namespace tokenyard
