#include "exchange/runtime/captured_graphs.h"

#include <atomic>
#include <utility>

#include "core/deferred_errors.h"
#include "exchange/protocol/mismatch.h"
#include "exchange/protocol/sequencing.h"
#include "exchange/runtime/launches.h"

namespace tokenyard {

// After close(), only a replay can stop an exchange.
std::exception_ptr take_stale_replay(Timeline& timeline) {
  Report& report = timeline.report();
  if (load_acquire(timeline.stop_request().closed) == 0) return nullptr;
  if (std::atomic_ref(report.stopped).exchange(0) == 0) return nullptr;
  return std::make_exception_ptr(MismatchError(describe(report.fault.mismatch)));
}

// What the graphs of one connection hold.
struct CapturedGraphs::Captured {
  Captured() = default;
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() {
    if (const auto error = take_stale_replay(*timeline)) defer_error(error);
  }

  Windows windows;  // These three only once the graphs are stale.
  std::shared_ptr<Window> private_memory, sink;
  std::shared_ptr<Timeline> timeline;
  std::shared_ptr<internode::RelayExecutor> executor;
  std::shared_ptr<void> exchange;  // Only while they are valid.
};

std::shared_ptr<Launches> CapturedGraphs::launches_of(const Context& context) const {
  const auto capture = connection_.timeline->capture(context);
  return capture ? Launches::of(*capture, device_) : nullptr;
}

void CapturedGraphs::give_to_graph(std::shared_ptr<void> object, const Context& context) const {
  if (const auto launches = launches_of(context)) return launches->keep(std::move(object));
  connection_.timeline->give_to_graph(std::move(object), context);
}

void CapturedGraphs::join_capture(std::shared_ptr<void> exchange, const Tensor& status,
                                  const std::shared_ptr<CallLock>& lock, const Context& context) {
  std::shared_ptr<Captured> captured = captured_.lock();
  if (!captured) {
    captured_ = captured = std::make_shared<Captured>();
    captured->timeline = connection_.timeline;
    if (connection_.relay) captured->executor = connection_.relay->executor();
    captured->exchange = std::move(exchange);
  }
  give_to_graph(std::make_shared<std::pair<Tensor, decltype(captured)>>(status, captured), context);
  if (const auto launches = launches_of(context)) return launches->order(lock, connection_.timeline);
  connection_.timeline->add_event_nodes(context);
}

void CapturedGraphs::make_stale() {
  const std::shared_ptr<Captured> captured = std::exchange(captured_, {}).lock();
  if (!captured) return;
  captured->windows = connection_.windows;
  captured->private_memory = connection_.private_memory;
  captured->sink = connection_.sink;
  captured->exchange.reset();
  connection_.timeline->set_between_calls(connection_.at.own().control().stopped, kStale);
}

}  // namespace tokenyard
