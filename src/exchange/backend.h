// What a device provides. The steps are those of sequencing.h.
#pragma once

#include <memory>

#include "core/waiter.h"
#include "exchange/returns.h"
#include "exchange/weighing.h"
#include "tokenyard/context.h"

namespace tokenyard {

// Runs or queues the steps of one call.
class Steps {
 public:
  virtual ~Steps() = default;
  virtual void open(const Endpoint& at, const Intent& intent) = 0;
  virtual void send(const DispatchCall& call) = 0;
  virtual void meet(const DispatchCall& call) = 0;
  virtual void receive(const DispatchCall& call) = 0;
  virtual void weigh(const CombineCall& call, Weighing part) = 0;
  virtual void send(const CombineCall& call) = 0;
  virtual void meet(const CombineCall& call) = 0;
  virtual void receive(const CombineCall& call) = 0;
  virtual void send(const ReturnCall& call) = 0;
  virtual void receive(const ReturnCall& call) = 0;

  // Stops the exchange, unless it has stopped already.
  virtual void stop(const Endpoint& at, const Fault& fault) = 0;

  // All four steps at once, which may hold up to `waiting_sms` while it waits. Peers need not do the same.
  // Returns false, having done nothing, if the steps must run one by one.
  virtual bool whole(const DispatchCall& /*call*/, int /*waiting_sms*/) { return false; }
  virtual bool whole(const CombineCall& /*call*/, int /*waiting_sms*/) { return false; }
};

// Keeps one exchange's calls in the order that the host made them, whatever their streams.
class Timeline {
 public:
  virtual ~Timeline() = default;
  virtual Report& report() = 0;
  virtual bool capturing(const Context& context) = 0;

  // Whether a step is launched without waiting for the one before it to end.
  virtual bool launches_early() = 0;

  // A default for `sms` when `ranks` threads share the device.
  virtual std::optional<int> share_of_sms(int ranks) = 0;

  // How many SMs a call may hold while it waits, if every open exchange of this process did the same at once.
  virtual int waiting_sms() = 0;

  // Orders what the context queues next after the last mark.
  virtual void follow(const Context& context) = 0;
  virtual void mark(const Context& context) = 0;

  // Waits on the host for the last mark outside a graph.
  virtual void drain(const Interrupt& interrupt) = 0;

  // Waits for the replays of graphs too, which may be on any stream.
  virtual void drain_graphs() = 0;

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
}  // namespace gpu

}  // namespace tokenyard
