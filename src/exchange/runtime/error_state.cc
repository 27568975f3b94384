#include "exchange/runtime/error_state.h"

#include <iostream>
#include <utility>

#include "core/checks.h"
#include "exchange/protocol/mismatch.h"
#include "transport/bootstrap.h"

namespace tokenyard {
namespace {

std::string describe_overflow(const Overflow& overflow, int rank) {
  return text("A dispatch needed ", overflow.rows_needed, " rows on rank ", overflow.rank,
              ", which had less capacity, so tokens of rank ", rank, " came back as NaN.");
}

}  // namespace

ErrorState::ErrorState(const Connection& connection, const ExchangeConfig& config)
    : connection_(connection), at_(connection.at), config_(config) {}

void ErrorState::abandon(const std::exception_ptr& cause, const Context& context) {
  try {
    std::rethrow_exception(cause);
  } catch (const PeerTimeout&) {
    stop_ = cause;
  } catch (const MismatchError&) {
    stop_ = cause;
  } catch (...) {
    stop_ = std::make_exception_ptr(
        std::runtime_error("This Exchange has stopped, because an earlier call was interrupted or failed "
                           "half way. Call recover() on every rank, or close it."));
    return;
  }
  // Unless a kernel found it, and has set the status itself.
  if (load_acquire(at_.report->stopped) == 0) update_status(context);
}

void ErrorState::throw_if_stopped() {
  if (stop_) std::rethrow_exception(stop_);
  Report& report = *at_.report;
  if (load_acquire(report.stopped) == 0) return;
  try {
    throw_fault(report);
  } catch (const std::runtime_error&) {
    stop_ = std::current_exception();
    throw;
  }
}

void ErrorState::throw_fault(const Report& report) const {
  if (connection_.relay) connection_.relay->report_failure();
  if (report.fault.mismatch) throw MismatchError(describe(report.fault.mismatch));
  std::vector<int> at_fault;
  for (int rank = 0; rank < at_.shape().ranks; ++rank) {
    if (report.fault.blamed.has(rank)) at_fault.push_back(rank);
  }
  if (connection_.relay) at_fault = connection_.relay->at_fault();
  throw peer_timeout(at_.rank, at_.timeout, at_fault,
                     text(report.box == kOutbox ? "dispatch " : "combine ", report.call));
}

void ErrorState::resume(const Context& context) {
  stop_ = nullptr;
  update_status(context);
}

void ErrorState::update_status(const Context& context) const {
  if (at_.status == nullptr) return;
  const Report& report = *at_.report;
  const std::int32_t status =
      stop_ || report.bad_id != 0 || report.overflow_needed != 0 || report.peer_overflow ? 1 : 0;
  connection_.timeline->copy(at_.status, &status, sizeof(status), context);
}

std::string ErrorState::describe_bad_id(std::int64_t id) const {
  return text("topk_ids on rank ", at_.rank, " held ", id,
              ", but ids must be below num_experts=", at_.shape().experts,
              ", or negative for an unused slot. The tokens that had one came back as NaN.");
}

void ErrorState::warn_of_input_errors() {
  const auto warn = [this](const std::string& message) {
    const std::string full = message + " check() will raise this.";
    if (config_.warn) return config_.warn(full);
    std::cerr << "tokenyard: " << full << '\n';
  };
  if (const auto id = load_acquire(at_.report->bad_id); id != 0 && !std::exchange(warned_of_id_, true)) {
    warn(describe_bad_id(id));
  }
  const auto needed = load_acquire(at_.report->overflow_needed);
  if (needed != 0 && !std::exchange(warned_of_overflow_, true)) {
    warn(text("A dispatch on rank ", at_.rank, " needed a capacity of ", needed, " rows and had less."));
  }
  const Overflow of_peer = load_acquire(at_.report->peer_overflow);
  if (of_peer && !std::exchange(warned_of_overflow_, true)) warn(describe_overflow(of_peer, at_.rank));
}

std::exception_ptr ErrorState::take_input_error() {
  Report& report = *at_.report;
  if (const auto id = std::exchange(report.bad_id, 0); id != 0) {
    warned_of_id_ = false;
    return std::make_exception_ptr(RoutingError(describe_bad_id(id)));
  }
  const auto needed = std::exchange(report.overflow_needed, 0);
  const Overflow of_peer = std::exchange(report.peer_overflow, {});
  if (needed == 0 && !of_peer) return nullptr;
  warned_of_overflow_ = false;
  std::string message;
  if (needed != 0) {
    message = text("capacity was ", report.overflow_capacity, " on rank ", at_.rank, ", but ", needed,
                   " rows were needed. The tokens that did not fit came back as NaN. ");
  }
  if (of_peer) message += describe_overflow(of_peer, at_.rank) + " ";
  message +=
      "Raise capacity or group_stride, or leave them out. A call's max_tokens must bound every rank's "
      "tokens.";
  return std::make_exception_ptr(CapacityError(message, needed != 0 ? needed : of_peer.rows_needed));
}

void ErrorState::throw_input_error(const Context& context) {
  const std::exception_ptr error = take_input_error();
  if (!error) return;
  update_status(context);
  std::rethrow_exception(error);
}

}  // namespace tokenyard
