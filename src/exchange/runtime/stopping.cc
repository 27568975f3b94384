// How a Communicator stops after a failure, and stops the rank's other exchanges on the group with it.
#include <stdexcept>

#include "exchange/runtime/communicator.h"

namespace tokenyard {

bool Communicator::has_stopped() const {
  return errors_.has_thrown() || load_acquire(at().report->stopped) != 0;
}

void Communicator::throw_own_stop() {
  try {
    errors_.throw_if_stopped();
  } catch (...) {
    stop_other_exchanges(std::current_exception());
    throw;
  }
}

void Communicator::throw_if_stopped(const Context& context) {
  stop_with_group(context);
  throw_own_stop();
}

void Communicator::stop_with_group(const Context& context) {
  const std::exception_ptr cause = stop_group_->cause();
  if (!cause || errors_.has_thrown()) return;
  if (capturing(context)) std::rethrow_exception(cause);
  timeline().follow(context);
  make_steps(config_.device, {.stream = context.stream}, config_.interrupt)
      ->stop(at(), at().stop_request->fault);
  timeline().mark(context);
  errors_.abandon(cause, context);
}

void Communicator::stop_with(const Fault& fault, const Context& context) {
  timeline().follow(context);
  make_steps(config_.device, {.stream = context.stream}, config_.interrupt)->stop(at(), fault);
  wait_for_all_calls(context);
}

void Communicator::abandon_call(const std::exception_ptr& cause, const Context& context) {
  timeline().mark(context);
  stop_other_exchanges(cause);
  errors_.abandon(cause, context);
}

void Communicator::stop_other_exchanges(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const PeerTimeout& error) {
    if (!stop_group_->stop_all(error)) return;
  } catch (...) {
    return;
  }
  // A peer that waits in another exchange would otherwise blame this rank too. On a GPU, the calls that are
  // queued on that exchange tell it.
  for (const StopGroup::OpenExchange& entry : stop_group_->exchanges()) {
    Communicator& other = *entry.communicator;
    const Lock held = other.try_lock();
    if (&other == this || !held || other.lock_->reentered() || other.closing_) continue;
    if (!other.config_.device.is_cuda()) other.stop_with_group({});
  }
}

std::exception_ptr Communicator::take_uncollected() {
  try {
    if (!cut_short_ && !errors_.has_thrown() && !stop_group_->cause()) throw_own_stop();
  } catch (const std::runtime_error&) {
    return std::current_exception();
  }
  return errors_.take_input_error();
}

}  // namespace tokenyard
