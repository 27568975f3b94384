// What a device provides. The steps are those of sequencing.h.
#pragma once

#include <memory>

#include "core/waiter.h"
#include "exchange/call.h"
#include "tokenyard/context.h"

namespace tokenyard {

// Runs or queues the steps of one call.
class Steps {
 public:
  virtual ~Steps() = default;
  virtual void open(const Endpoint& at, Box box) = 0;
  virtual void send(const DispatchCall& call) = 0;
  virtual void meet(const DispatchCall& call) = 0;
  virtual void receive(const DispatchCall& call) = 0;
  virtual void send(const CombineCall& call) = 0;
  virtual void meet(const CombineCall& call) = 0;
  virtual void receive(const CombineCall& call) = 0;
};

// Keeps one exchange's calls in the order that the host made them, whatever their streams.
class Timeline {
 public:
  virtual ~Timeline() = default;
  virtual Report& report() = 0;
  virtual bool capturing(const Context& context) = 0;

  // A default for `sms` when `ranks` threads share the device.
  virtual std::optional<int> share_of_sms(int ranks) = 0;

  // Orders what the context queues next after the last mark.
  virtual void follow(const Context& context) = 0;
  virtual void mark(const Context& context) = 0;

  // Waits on the host for the last mark outside a graph.
  virtual void drain(const Interrupt& interrupt) = 0;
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
