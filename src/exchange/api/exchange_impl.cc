#include "exchange/api/exchange_impl.h"

#include <iostream>
#include <utility>

#include "core/checks.h"
#include "core/cleanup_thread.h"
#include "core/deferred_errors.h"

namespace tokenyard {

ExchangeImpl::ExchangeImpl(RankGroup group, ExchangeConfig config)
    : communicator(std::move(config)), sequencer(communicator), membership(std::move(group), sequencer) {}

ExchangeImpl::~ExchangeImpl() { tear_down_and_warn(); }

void ExchangeImpl::warn(const std::exception_ptr& error) const noexcept {
  try {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& lost) {
      const std::string message =
          text("An Exchange ended with an error that nobody collected: ", lost.what());
      if (communicator.config().warn) return communicator.config().warn(message);
      std::cerr << "tokenyard: " << message << '\n';
    }
  } catch (...) {
    return;  // There is no other way to tell.
  }
}

// Returns the errors that nobody has collected.
std::vector<std::exception_ptr> ExchangeImpl::tear_down() {
  if (!communicator.is_connected()) return {};
  std::vector<std::exception_ptr> errors = communicator.disconnect();
  membership.release_group();
  return errors;
}

void ExchangeImpl::tear_down_and_warn() noexcept {
  try {
    for (const std::exception_ptr& error : tear_down()) warn(error);
  } catch (...) {
    warn(std::current_exception());
  }
}

void ExchangeImpl::close(bool throws) {
  communicator.begin_closing();
  const auto lock = communicator.lock();
  // A signal handler has interrupted a call, which must unwind before its windows go.
  if (lock.mutex()->reentered())
    return lock.mutex()->before_last_unlock([self = shared_from_this()] { self->tear_down_and_warn(); });
  if (!throws) return tear_down_and_warn();
  const std::vector<std::exception_ptr> errors = tear_down();
  for (std::size_t later = 1; later < errors.size(); ++later) warn(errors[later]);
  if (!errors.empty()) std::rethrow_exception(errors[0]);
}

void ExchangeImpl::release() {
  if (const auto lock = communicator.lock();
      communicator.is_connected() && communicator.graphs().any_valid()) {
    // The process may be about to exit, while peers still wait for its queued calls.
    communicator.timeline().finish();
    communicator.errors().warn_of_input_errors();
    // Nobody can call this exchange's check() any more, so its graphs' errors go to the process-wide one.
    return watch_errors([left = weak_from_this()] {
      const auto exchange = left.lock();
      if (!exchange) return false;
      const auto checking = exchange->communicator.lock();
      if (!exchange->communicator.is_connected()) return false;
      if (const auto error = exchange->communicator.take_uncollected()) std::rethrow_exception(error);
      return true;
    });
  }
  close(false);
}

void prepare_for_exit() { stop_cleanup_thread(); }

}  // namespace tokenyard
