// rebalance(): how an exchange goes on with another placement.
//
// The ranks agree on it, receive their new weights beside those in use, and hear that all have theirs. Only
// then do they switch. A failure in that last step may leave some ranks behind, and rejoin() brings them
// along.
#include <algorithm>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/membership/deadlock.h"
#include "exchange/membership/membership.h"
#include "exchange/membership/window_contents.h"

namespace tokenyard {
namespace {

constexpr double kSecondsToRefuse = 2;

}  // namespace

// Runs `move.run` without the lock, since it makes calls. If it fails on one rank, the others may be waiting
// for that rank's rows. So that rank stops the exchange if they do not come to the store, and all of them
// throw its reason.
void Membership::move_weights(Bootstrap& bootstrap, const WeightMove& move, Communicator::Lock& lock,
                              const Context& context) {
  std::exception_ptr own, mismatch;
  Interrupt stop;
  const auto run = [&]() -> std::string {
    try {
      lock.unlock();
      try {
        if (move.run) move.run();
      } catch (...) {
        lock = communicator_.lock_open();
        // The caller may have wrapped a PeerTimeout, which the other ranks need as it is.
        communicator_.throw_if_stopped(context);
        throw;
      }
      lock = communicator_.enter(context);
      communicator_.wait_for_all_calls(context);
      communicator_.throw_if_stopped(context);
    } catch (const PeerTimeout&) {
      throw;
    } catch (const MismatchError&) {
      mismatch = std::current_exception();
    } catch (const std::exception& error) {
      if (!lock) throw;
      own = std::current_exception();
      stop = stop_if_kept_waiting(communicator_, context);
      return text(": ", error.what());
    }
    return {};
  };
  std::vector<std::string> reasons;
  try {
    reasons = bootstrap.all_gather(run, [&] {
      if (stop) stop();
    });
  } catch (const std::runtime_error&) {
    if (!own) throw;
  }
  if (own) std::rethrow_exception(own);
  for (const int rank : bootstrap.present()) {
    if (reasons[rank].empty()) continue;
    throw std::runtime_error(
        text("No weight has moved, because rebalance() failed on rank ", rank, reasons[rank]));
  }
  bootstrap.all_gather([&] {
    if (mismatch) std::rethrow_exception(mismatch);
    return std::string();
  });
}

void Membership::rebalance(const ExpertsByRank& by_rank, const WeightMove& move, const Context& context) {
  const Traced range("tokenyard rebalance");
  auto lock = communicator_.enter(context);
  communicator_.refuse_capture("rebalance()", context);
  const Purpose purpose = purpose_of("rebalance()", Purpose::Kind::kPlain);
  Placement next;
  std::string terms;
  try {
    if (sequencer_.has_pending()) throw ValueError("A call is pending. Finish it before rebalance().");
    next = members_.placement.moved_to(by_rank);
    if (move.prepare) terms = move.prepare();
  } catch (const std::exception&) {
    // The peers get only a short time to hear of a bad argument, and none if they did not come for the last
    // one.
    const double seconds = std::min(config().timeout, refused_alone_ ? 1e-3 : kSecondsToRefuse);
    Bootstrap brief(group_, purpose, seconds, config().interrupt, excluded());
    refused_alone_ = !brief.refuse(std::current_exception());
    throw;
  }
  Bootstrap bootstrap(group_, purpose, config().timeout, config().interrupt, excluded());
  bootstrap.rendezvous(watch_for_calls(group_, config().device, context));
  refused_alone_ = false;
  require_agreement(bootstrap, bootstrap.all_gather([&] {
    return text("placement ", next.digest(), " ", terms, " bytes_per_expert ", move.bytes_per_expert);
  }));
  move_weights(bootstrap, move, lock, context);

  if (move.may_finish_later || !move.run) unfinished_ = next;
  try {
    bootstrap.all_gather([] { return std::string(); });
  } catch (...) {
    communicator_.errors().abandon(std::current_exception(), context);
    throw;
  }
  if (!next.same_group_counts(members_.placement))
    return reconnect(bootstrap, next, rebalances_ + 1, context);
  communicator_.collect_counters(context);
  write_epoch(communicator_.connection().private_state(), communicator_.at().layout, next, ++epoch_);
  members_.placement = std::move(next);
  ++rebalances_;
  unfinished_.reset();
  begin_epoch();
}

}  // namespace tokenyard
