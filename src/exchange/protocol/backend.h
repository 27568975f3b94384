// What each back end, CPU or CUDA, provides: the Steps of a call, which sequencing.h explains, and a Timeline
// that keeps an exchange's calls in order.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/waiter.h"
#include "exchange/protocol/returns.h"
#include "exchange/protocol/source_weights.h"
#include "tokenyard/context.h"

namespace tokenyard {

// Runs or queues the steps of one call.
class Steps {
 public:
  virtual ~Steps() = default;
  virtual void open(const Endpoint& at, const CallInfo& info) = 0;
  virtual void send(const DispatchCall& call) = 0;
  virtual void meet(const DispatchCall& call) = 0;
  virtual void receive(const DispatchCall& call) = 0;
  virtual void share_weights(const CombineCall& call, WeightPhase part) = 0;
  virtual void send(const CombineCall& call) = 0;
  virtual void meet(const CombineCall& call) = 0;
  virtual void receive(const CombineCall& call) = 0;
  virtual void send(const ReturnCall& call) = 0;
  virtual void receive(const ReturnCall& call) = 0;

  // Stops the exchange, unless it has stopped already.
  virtual void stop(const Endpoint& at, const Fault& fault) = 0;

  // All four steps as one kernel, which may hold up to `waiting_sms` while it waits. Peers need not do the
  // same. Returns false, having done nothing, if the steps must run one by one.
  virtual bool fused(const DispatchCall& /*call*/, int /*waiting_sms*/) { return false; }
  virtual bool fused(const CombineCall& /*call*/, int /*waiting_sms*/) { return false; }
};

// Keeps one exchange's calls in the order that the host made them, whatever their streams. Each call begins
// with `follow`, which on a GPU waits for an event, and ends with `mark`, which records one. A graph's calls
// count as made when it is launched.
class Timeline {
 public:
  virtual ~Timeline() = default;
  virtual Report& report() = 0;
  virtual StopRequest& stop_request() = 0;

  // The id of the capture that the context is part of, if any.
  virtual std::optional<std::uint64_t> capture(const Context& context) = 0;
  bool capturing(const Context& context) { return capture(context).has_value(); }

  // These two are for a graph with no launcher, which the context is capturing. It holds `object` for as long
  // as it can run. With event nodes, from its first call on, its launches need no `follow` and `mark`.
  virtual void give_to_graph(std::shared_ptr<void> object, const Context& context) = 0;
  virtual void add_event_nodes(const Context& context) = 0;

  // Whether a step's kernel is launched without waiting for the one before it to end: programmatic dependent
  // launch.
  virtual bool launches_early() = 0;

  // A default for `sms` when `ranks` threads share the device.
  virtual std::optional<int> share_of_sms(int ranks) = 0;

  // How many SMs a call may hold while it waits, if every open exchange of this process did the same at once.
  virtual int waiting_sms() = 0;

  // Orders what the context queues next after the last mark. Returns whether this is the exchange's first
  // call in a capture.
  virtual bool follow(const Context& context) = 0;
  virtual void mark(const Context& context) = 0;

  // `mark`, for each exchange of a graph that has just been launched. They share one mark, because each would
  // cost time on the device. The graph keeps `shared`, and the `first` exchange sets it.
  virtual void mark_launch(std::shared_ptr<void>& shared, bool first, const Context& context) = 0;

  // Waits on the host for the last mark outside a capture.
  virtual void drain(const Interrupt& interrupt) = 0;

  // These three serve finalizers too: they run during any capture, and after CUDA has failed or shut down.
  // `finish` waits for all calls and replays. After `close`, only stale graphs use the timeline.
  virtual void finish() = 0;
  virtual void set_between_calls(std::uint32_t& on_device, std::uint32_t value) = 0;
  virtual void close() = 0;

  // Between the host and the device, either way, after what the context has queued. It waits for the copy.
  virtual void copy(void* to, const void* from, std::size_t bytes, const Context& context) = 0;
};

std::unique_ptr<Steps> make_steps(Device device, const Context& context, const Interrupt& interrupt);
std::unique_ptr<Timeline> make_timeline(Device device);

namespace cpu {
std::unique_ptr<Steps> make_steps(const Context& context, const Interrupt& interrupt);
std::unique_ptr<Timeline> make_timeline();
}  // namespace cpu

namespace gpu {
std::unique_ptr<Steps> make_steps(Device device, const Context& context);
std::unique_ptr<Timeline> make_timeline(Device device);
std::optional<std::uint64_t> capture_of(Device device, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
