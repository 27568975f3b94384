// How an exchange ends, and what it leaves to the CUDA graphs that captured its calls.
//
// A graph's kernels have the addresses of a window, a report and a status, so the graph keeps those alive.
// While it is valid it keeps the whole exchange. Once it is stale it keeps only the memory, and its window is
// marked, so that each call in it writes NaN and reports why.
#include <iostream>
#include <utility>

#include "core/checks.h"
#include "core/cleanup_thread.h"
#include "core/deferred_errors.h"
#include "exchange/protocol/mismatch.h"
#include "exchange/protocol/sequencing.h"
#include "exchange/runtime/launches.h"
#include "exchange/runtime/sequencer.h"

namespace tokenyard {
namespace {

// After close(), whatever stops an exchange is a replay.
std::exception_ptr take_stale_replay(Timeline& timeline) {
  Report& report = timeline.report();
  if (load_acquire(timeline.stop_request().closed) == 0) return nullptr;
  if (std::atomic_ref(report.stopped).exchange(0) == 0) return nullptr;
  return std::make_exception_ptr(MismatchError(describe(report.fault.mismatch)));
}

// Whether graphs that were captured on `last` are right on `fresh`, once it has the same address.
bool suits_graphs(const Connection& last, const Connection& fresh) {
  return !last.at.shape().relayed && !fresh.relay &&
         fresh.placement.physical_experts() == last.placement.physical_experts() &&
         fresh.placement.same_group_counts(last.placement.without(fresh.placement.excluded()));
}

}  // namespace

// What the graphs of one connection hold.
struct Sequencer::Captured {
  Captured() = default;
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() {
    if (const auto error = take_stale_replay(*timeline)) defer_error(error);
  }

  Windows windows;  // These two only once the graphs are stale...
  std::shared_ptr<Window> sink;
  std::shared_ptr<Timeline> timeline;
  std::shared_ptr<internode::RelayExecutor> executor;
  std::shared_ptr<Sequencer> exchange;  // ...and this only until then.
};

std::shared_ptr<Launches> Sequencer::launches_of(const Context& context) const {
  const auto capture = connection_.timeline->capture(context);
  return capture ? Launches::of(*capture, config_.device) : nullptr;
}

void Sequencer::give_to_graph(std::shared_ptr<void> object, const Context& context) {
  if (const auto launches = launches_of(context)) return launches->keep(std::move(object));
  connection_.timeline->give_to_graph(std::move(object), context);
}

void Sequencer::join_capture(const Context& context) {
  std::shared_ptr<Captured> captured = captured_.lock();
  if (!captured) {
    captured_ = captured = std::make_shared<Captured>();
    captured->timeline = connection_.timeline;
    if (connection_.relay) captured->executor = connection_.relay->executor();
    captured->exchange = shared_from_this();
  }
  give_to_graph(std::make_shared<std::pair<Tensor, decltype(captured)>>(status_, captured), context);
  if (const auto launches = launches_of(context)) return launches->order(shared_mutex_, connection_.timeline);
  connection_.timeline->add_event_nodes(context);
}

void Sequencer::make_graphs_stale() {
  const std::shared_ptr<Captured> captured = std::exchange(captured_, {}).lock();
  if (!captured) return;
  captured->windows = connection_.windows;
  captured->sink = connection_.sink;
  captured->exchange.reset();
  connection_.timeline->set_between_calls(at().own().control().stopped, kStale);
}

void Sequencer::replace_connection(Connection fresh) {
  if (suits_graphs(connection_, fresh)) {
    fresh.window().take_private_address(connection_.window());
    fresh.bind_window();
  } else {
    make_graphs_stale();
  }
  connection_ = std::move(fresh);
}

std::exception_ptr Sequencer::take_uncollected() {
  try {
    if (!cut_short_ && !errors_.has_thrown() && !stop_group_.cause()) throw_own_stop();
  } catch (const std::runtime_error&) {
    return std::current_exception();
  }
  return errors_.take_input_error();
}

void Sequencer::warn(const std::exception_ptr& error) const noexcept {
  try {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& lost) {
      const std::string message =
          text("An Exchange ended with an error that nobody collected: ", lost.what());
      if (config_.warn) return config_.warn(message);
      std::cerr << "tokenyard: " << message << '\n';
    }
  } catch (...) {
    return;  // There is no other way to tell.
  }
}

std::vector<std::exception_ptr> Sequencer::tear_down() {
  std::vector<std::exception_ptr> errors;
  if (!connection_.timeline) return errors;
  if (cut_short_) stop_group_.end_waits();
  connection_.timeline->finish();
  while (auto error = take_uncollected()) errors.push_back(std::move(error));
  stop_group_.leave();
  connection_.relay.reset();
  StopRequest& request = connection_.timeline->stop_request();
  request.status_is_gone = !status_.owner;
  at().report->stopped = 0;
  store_release(request.closed, 1U);
  make_graphs_stale();
  if (connection_.timeline.use_count() > 1) {
    watch_errors([left = std::weak_ptr(connection_.timeline)] {
      const auto timeline = left.lock();
      if (const auto error = timeline ? take_stale_replay(*timeline) : nullptr) std::rethrow_exception(error);
      return timeline != nullptr;
    });
  }
  connection_.timeline->close();
  connection_.timeline.reset();
  connection_.windows = {};
  connection_.sink.reset();
  group_ = {};
  return errors;
}

void Sequencer::tear_down_and_warn() noexcept {
  try {
    for (const std::exception_ptr& error : tear_down()) warn(error);
  } catch (...) {
    warn(std::current_exception());
  }
}

Sequencer::~Sequencer() { tear_down_and_warn(); }

void Sequencer::close(bool throws) {
  closing_ = true;
  const std::scoped_lock lock(mutex_);
  if (mutex_.reentered())
    return mutex_.before_last_unlock([self = shared_from_this()] { self->tear_down_and_warn(); });
  if (!throws) return tear_down_and_warn();
  const std::vector<std::exception_ptr> errors = tear_down();
  for (std::size_t later = 1; later < errors.size(); ++later) warn(errors[later]);
  if (!errors.empty()) std::rethrow_exception(errors[0]);
}

void Sequencer::release() {
  if (std::unique_lock lock(mutex_); connection_.timeline && !captured_.expired()) {
    // The process may be about to exit, while peers still wait for its queued calls.
    connection_.timeline->finish();
    errors_.warn_of_input_errors();
    return watch_errors([left = weak_from_this()] {
      const auto exchange = left.lock();
      if (!exchange) return false;
      const std::scoped_lock checking(exchange->mutex_);
      if (!exchange->connection_.timeline) return false;
      if (const auto error = exchange->take_uncollected()) std::rethrow_exception(error);
      return true;
    });
  }
  close(false);
}

void prepare_for_exit() { stop_cleanup_thread(); }

}  // namespace tokenyard
