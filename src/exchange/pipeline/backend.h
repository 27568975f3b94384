// What each back end provides for a pipelined layer, beside its Steps. On the CPU there is only one stream,
// so the waves run in a row.
#pragma once

#include <memory>

#include "core/waiter.h"
#include "exchange/pipeline/box_copies.h"
#include "tokenyard/context.h"

namespace tokenyard {

class WaveSteps {
 public:
  // What a stream had queued at some time.
  using Mark = std::shared_ptr<void>;

  virtual ~WaveSteps() = default;

  virtual void plan(const WavePlan& plan, const Context& context) = 0;
  virtual void announce_groups(const Endpoint& at, Box box, int groups, const Context& context) = 0;
  virtual void await_outboxes(const Endpoint& at, int groups, const Context& context) = 0;
  virtual void copy(const SlotsTransfer& slots, const Context& context) = 0;
  virtual void copy(const OutboxStage& stage, const Context& context) = 0;
  virtual void copy(const InboxCopy& copy, const Context& context) = 0;

  // Side stream 0 or 1, for a call on this context.
  virtual void* side_stream(int /*index*/, const Context& /*context*/) { return nullptr; }
  virtual Mark mark(void* /*stream*/) { return nullptr; }
  virtual void wait(void* /*stream*/, const Mark& /*mark*/) {}
};

namespace cpu {
std::unique_ptr<WaveSteps> make_wave_steps(const Interrupt& interrupt);
}

namespace gpu {
std::unique_ptr<WaveSteps> make_wave_steps(Device device);
}

}  // namespace tokenyard
