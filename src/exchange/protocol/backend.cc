#include "exchange/protocol/backend.h"

#include <utility>

#include "core/checks.h"
#include "core/trace.h"

namespace tokenyard {
namespace {

class TracedSteps final : public Steps {
 public:
  explicit TracedSteps(std::unique_ptr<Steps> steps) : steps_(std::move(steps)) {}

  void open(const Endpoint& at, const CallInfo& info) override {
    in(info.box == kOutbox ? "tokenyard dispatch: open" : "tokenyard combine: open")->open(at, info);
  }
  void send(const DispatchCall& call) override { in("tokenyard dispatch: send")->send(call); }
  void meet(const DispatchCall& call) override { in("tokenyard dispatch: meet")->meet(call); }
  void receive(const DispatchCall& call) override { in("tokenyard dispatch: receive")->receive(call); }
  void share_weights(const CombineCall& call, WeightPhase part) override {
    in("tokenyard combine: share weights")->share_weights(call, part);
  }
  void send(const CombineCall& call) override { in("tokenyard combine: send")->send(call); }
  void meet(const CombineCall& call) override { in("tokenyard combine: meet")->meet(call); }
  void receive(const CombineCall& call) override { in("tokenyard combine: receive")->receive(call); }
  void send(const ReturnCall& call) override { in("tokenyard dispatch backward: send")->send(call); }
  void receive(const ReturnCall& call) override { in("tokenyard dispatch backward: receive")->receive(call); }
  void stop(const Endpoint& at, const Fault& fault) override { in("tokenyard stop")->stop(at, fault); }

  bool fused(const DispatchCall& call, int waiting_sms) override {
    return in("tokenyard dispatch: fused")->fused(call, waiting_sms);
  }
  bool fused(const CombineCall& call, int waiting_sms) override {
    return in("tokenyard combine: fused")->fused(call, waiting_sms);
  }

 private:
  // Its range lasts to the end of the statement that calls through it.
  struct InRange {
    Traced range;
    Steps* steps;
    Steps* operator->() const { return steps; }
  };

  InRange in(const char* name) const { return {Traced(name), steps_.get()}; }

  std::unique_ptr<Steps> steps_;
};

}  // namespace

std::unique_ptr<Steps> make_steps([[maybe_unused]] Device device, const Context& context,
                                  const Interrupt& interrupt) {
  require_sms(context.sms);
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return std::make_unique<TracedSteps>(gpu::make_steps(device, context));
#endif
  return std::make_unique<TracedSteps>(cpu::make_steps(context, interrupt));
}

std::unique_ptr<Timeline> make_timeline([[maybe_unused]] Device device) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return gpu::make_timeline(device);
#endif
  return cpu::make_timeline();
}

}  // namespace tokenyard
