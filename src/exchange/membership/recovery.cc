// How all the exchanges of a group go on after a failure.
//
// The ranks meet once, and whoever does not come is excluded. So a rank that was blamed, but was only slow,
// is kept. Then each exchange moves to fresh windows. If a rank is lost during that, they start again.
#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/trace.h"
#include "exchange/protocol/sequencing.h"
#include "exchange/runtime/sequencer.h"

namespace tokenyard {
namespace {

bool has(const std::vector<int>& numbers, int number) { return std::ranges::count(numbers, number) > 0; }

}  // namespace

class Sequencer::Recovery {
 public:
  // Every thread takes the locks in the same order.
  Recovery(Sequencer& called, double timeout, const Context& context)
      : called_(called), timeout_(timeout), context_(context) {
    for (auto& exchange : called.siblings()) {
      try {
        locks_.push_back(exchange->lock_open());
      } catch (const ValueError&) {
        if (exchange->closing_) continue;
        throw;
      }
      exchanges_.push_back(std::move(exchange));
    }
    const auto open = called.lock_to_read();
    called.refuse_capture("recover()", context);
  }

  void run() {
    for (const auto& exchange : exchanges_) exchange->wait_for_all_calls(context_of(*exchange));
    for (const auto& exchange : exchanges_) {
      exchange->stop_for_sibling(context_of(*exchange));
      if (const auto& store = exchange->group_.store)
        store->limit_waits(std::max(exchange->config_.timeout, 1.0));
    }
    for (int rank = 0; rank < called_.group_.size; ++rank) {
      const auto lacks = [rank](const auto& exchange) {
        return has(exchange->connection_.placement.excluded(), rank);
      };
      if (std::ranges::all_of(exchanges_, lacks)) absent_.push_back(rank);
    }
    if (is_repeat()) return;
    for (int attempts_left = called_.group_.size;; --attempts_left) {
      try {
        return attempt();
      } catch (const PeerTimeout& error) {
        if (attempts_left == 0 || (!met_ && has(error.ranks, called_.group_.rank))) throw;
      } catch (const MismatchError&) {
        if (attempts_left == 0) throw;
      }
    }
  }

 private:
  Context context_of(const Sequencer& exchange) const {
    return exchange.config_.device == called_.config_.device ? context_ : Context{};
  }

  Bootstrap make_bootstrap() const {
    return {called_.group_,
            {"recover()", Purpose::Kind::kRecovering, called_.origin_},
            timeout_,
            called_.config_.interrupt,
            absent_};
  }

  // The windows count the calls, since the host does not see a graph's replays.
  bool is_repeat() const {
    const auto unused = [this](const auto& exchange) {
      if (exchange->closed_by_peer_) return true;
      if (!exchange->recovered_ || exchange->errors_.has_thrown() || exchange->at().report->stopped != 0)
        return false;
      return exchange->calls_started_by(exchange->at().rank, context_of(*exchange)) ==
             std::array{kCallZero, kCallZero};
    };
    if (!std::ranges::all_of(exchanges_, unused)) return false;
    const Bootstrap bootstrap = make_bootstrap();
    bootstrap.require_not_excluded();
    return !bootstrap.is_awaited();
  }

  void attempt() {
    met_ = false;
    std::vector<Interrupt> stops;
    stops.reserve(exchanges_.size());
    for (const auto& exchange : exchanges_)
      stops.push_back(exchange->stop_if_kept_waiting(context_of(*exchange)));
    Bootstrap all = make_bootstrap();
    all.rendezvous([&] {
      for (const Interrupt& stop : stops) stop();
    });
    met_ = true;
    absent_ = all.excluded();
    std::vector<int> own;
    for (const auto& exchange : exchanges_) {
      all.post_exclusions(exchange->origin_);
      if (!all.was_excluded(exchange->origin_)) own.push_back(exchange->origin_);
    }
    const std::vector<std::string> open = all.all_gather([&] { return write_ranks(own); });
    for (const auto& exchange : exchanges_) {
      if (!has(own, exchange->origin_)) continue;
      const auto has_closed = [&](int rank) {
        return !has(read_ranks(open[rank]), exchange->origin_) &&
               !has(exchange->connection_.placement.excluded(), rank);
      };
      exchange->closed_by_peer_ = std::ranges::any_of(all.present(), has_closed);
      if (!exchange->closed_by_peer_) rejoin(*exchange);
    }
  }

  void rejoin(Sequencer& exchange) const {
    std::vector<int> absent = exchange.connection_.placement.excluded();
    absent.insert(absent.end(), absent_.begin(), absent_.end());
    Bootstrap bootstrap(exchange.group_, exchange.purpose_of("recover()", Purpose::Kind::kRejoining),
                        exchange.config_.timeout, exchange.config_.interrupt, absent);
    bootstrap.rendezvous();
    exchange.rejoin(bootstrap, context_of(exchange));
    exchange.recovered_ = true;
  }

  Sequencer& called_;
  double timeout_;
  const Context& context_;
  std::vector<std::shared_ptr<Sequencer>> exchanges_;
  std::vector<std::unique_lock<CallLock>> locks_;
  std::vector<int> absent_;
  bool met_ = false;  // In this attempt. Until then, a rank that is blamed has been excluded.
};

std::vector<int> Sequencer::recover(std::optional<double> timeout, const Context& context) {
  const Traced range("tokenyard recover");
  if (timeout && !(std::isfinite(*timeout) && *timeout > 0))
    throw ValueError(text("timeout is ", *timeout, ", but must be a positive, finite number of seconds."));
  Recovery recovery(*this, timeout.value_or(config_.timeout), context);
  recovery.run();
  if (closed_by_peer_)
    throw ValueError(
        "Another rank has closed this Exchange. Make a new one on every rank, or exclude() that rank.");
  return connection_.placement.excluded();
}

}  // namespace tokenyard
