// recover(): how all of a rank's exchanges on a group go on after a failure.
//
// The ranks have one rendezvous, and whoever does not come is excluded. So a rank that was blamed, but was
// only slow, is kept. Then each exchange moves to fresh windows. If a rank is lost during that, they start
// again.
#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/membership/deadlock.h"
#include "exchange/membership/membership.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard {
namespace {

bool has(const std::vector<int>& numbers, int number) { return std::ranges::count(numbers, number) > 0; }

}  // namespace

// One call of recover(). It holds the locks of all the open exchanges.
class Membership::Recovery {
 public:
  // Every thread takes the locks in the same order.
  Recovery(Membership& called, double timeout, const Context& context)
      : called_(called), timeout_(timeout), context_(context) {
    for (const StopGroup::OpenExchange& entry : called.communicator_.stop_group().exchanges()) {
      try {
        locks_.push_back(entry.communicator->lock_open());
      } catch (const ValueError&) {
        if (entry.communicator->closing()) continue;
        throw;
      }
      exchanges_.push_back(Membership::of(entry));
    }
    const auto open = called.communicator_.lock_to_read();
    called.communicator_.refuse_capture("recover()", context);
  }

  void run() {
    for (const auto& exchange : exchanges_) exchange->communicator_.wait_for_all_calls(context_of(*exchange));
    for (const auto& exchange : exchanges_) {
      exchange->communicator_.stop_with_group(context_of(*exchange));
      exchange->limit_store_waits();
    }
    for (int rank = 0; rank < called_.group_.size; ++rank) {
      const auto lacks = [rank](const auto& exchange) { return has(exchange->excluded(), rank); };
      if (std::ranges::all_of(exchanges_, lacks)) absent_.push_back(rank);
    }
    if (is_repeat()) return;
    for (int attempts_left = called_.group_.size;; --attempts_left) {
      try {
        return attempt();
      } catch (const PeerTimeout& error) {
        // A rank that is itself blamed during the rendezvous has been excluded.
        if (attempts_left == 0 || (!past_rendezvous_ && has(error.ranks, called_.group_.rank))) throw;
      } catch (const MismatchError&) {
        if (attempts_left == 0) throw;
      }
    }
  }

 private:
  // The caller's stream serves only the exchanges on its device.
  Context context_of(const Membership& exchange) const {
    return exchange.config().device == called_.config().device ? context_ : Context{};
  }

  Bootstrap make_bootstrap() const {
    return {called_.group_,
            {"recover()", Purpose::Kind::kRecovering, called_.first_setup_},
            timeout_,
            called_.config().interrupt,
            absent_};
  }

  // Whether an earlier recover() has done the work: no exchange has made a call since, and no peer is in
  // another. The calls are read from the windows, since the host does not see a graph's replays.
  bool is_repeat() const {
    const auto unused = [this](const auto& exchange) {
      if (exchange->closed_by_peer_) return true;
      const Communicator& communicator = exchange->communicator_;
      if (!exchange->recovered_ || communicator.has_stopped()) return false;
      return calls_started_by(communicator.at().rank, communicator.connection(), context_of(*exchange)) ==
             CallsStarted{kCallZero, kCallZero};
    };
    if (!std::ranges::all_of(exchanges_, unused)) return false;
    const Bootstrap bootstrap = make_bootstrap();
    bootstrap.require_not_excluded();
    return !bootstrap.is_awaited();
  }

  void attempt() {
    past_rendezvous_ = false;
    std::vector<Interrupt> stops;
    stops.reserve(exchanges_.size());
    for (const auto& exchange : exchanges_)
      stops.push_back(stop_if_kept_waiting(exchange->communicator_, context_of(*exchange)));
    Bootstrap all = make_bootstrap();
    all.rendezvous([&] {
      for (const Interrupt& stop : stops) stop();
    });
    past_rendezvous_ = true;
    absent_ = all.excluded();

    // Each rank lists the exchanges that it has open, and has not been excluded from.
    std::vector<int> own;
    for (const auto& exchange : exchanges_) {
      all.post_exclusions(exchange->first_setup_);
      if (!all.was_excluded(exchange->first_setup_)) own.push_back(exchange->first_setup_);
    }
    const std::vector<std::string> open = all.all_gather([&] { return write_ranks(own); });
    for (const auto& exchange : exchanges_) {
      if (!has(own, exchange->first_setup_)) continue;
      const auto has_closed = [&](int rank) {
        return !has(read_ranks(open[rank]), exchange->first_setup_) && !has(exchange->excluded(), rank);
      };
      exchange->closed_by_peer_ = std::ranges::any_of(all.present(), has_closed);
      if (!exchange->closed_by_peer_) rejoin(*exchange);
    }
  }

  void rejoin(Membership& exchange) const {
    std::vector<int> absent = exchange.excluded();
    absent.insert(absent.end(), absent_.begin(), absent_.end());
    Bootstrap bootstrap(exchange.group_, exchange.purpose_of("recover()", Purpose::Kind::kRejoining),
                        exchange.config().timeout, exchange.config().interrupt, absent);
    bootstrap.rendezvous();
    exchange.rejoin(bootstrap, context_of(exchange));
    exchange.recovered_ = true;
  }

  Membership& called_;
  double timeout_;
  const Context& context_;
  std::vector<std::shared_ptr<Membership>> exchanges_;
  std::vector<Communicator::Lock> locks_;
  std::vector<int> absent_;
  bool past_rendezvous_ = false;  // In this attempt.
};

std::vector<int> Membership::recover(std::optional<double> timeout, const Context& context) {
  const Traced range("tokenyard recover");
  if (timeout && !(std::isfinite(*timeout) && *timeout > 0))
    throw ValueError(text("timeout is ", *timeout, ", but must be a positive, finite number of seconds."));
  Recovery recovery(*this, timeout.value_or(config().timeout), context);
  recovery.run();
  if (closed_by_peer_)
    throw ValueError(
        "Another rank has closed this Exchange. Make a new one on every rank, or exclude() that rank.");
  return excluded();
}

}  // namespace tokenyard
