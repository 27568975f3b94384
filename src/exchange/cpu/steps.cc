// The Steps of the CPU back end. Each has finished when it returns.
#include "core/cpu.h"
#include "exchange/cpu/rows.h"
#include "exchange/cpu/single_thread.h"
#include "exchange/protocol/backend.h"
#include "exchange/protocol/dispatch_plan.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard::cpu {
namespace {

void count_votes(const Endpoint& at, Box box) {
  if (at.local() || at.stopped()) return;
  at.report->any_vote = false;
  for (int peer = 0; peer < at.shape().ranks; ++peer)
    at.report->any_vote |= (box == kOutbox ? at.metadata_from(peer) : at.own_box()).votes(box)[peer];
}

class HostSteps final : public Steps {
 public:
  HostSteps(const Context& context, const Interrupt& interrupt)
      : threads_(threads(context)), interrupt_(interrupt) {}

  void open(const Endpoint& at, const CallInfo& info) override {
    SingleThread threads(interrupt_);
    open_buffer(threads, at, info);
  }

  void stop(const Endpoint& at, const Fault& fault) override { tokenyard::stop(at, kOutbox, fault); }

  void send(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::send(call, threads_);
    cast_vote(call.at, kOutbox, call.vote, 0, 1);
    announce(call.at, kOutbox, Flag::kSent, 0, 1);
  }

  void meet(const DispatchCall& call) override {
    SingleThread threads(interrupt_);
    plan_receive(threads, call, meet_peers(threads, call.at, kOutbox));
    count_votes(call.at, kOutbox);
  }

  void receive(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    if (call.chunk.last) announce(call.at, kOutbox, Flag::kOffered, 0, 1);
  }

  void share_weights(const CombineCall& call, WeightPhase part) override {
    SingleThread threads(interrupt_);
    const CallNumber number = next_weight_call(call.at);
    if (part != WeightPhase::kAwait) {
      publish_own_weights(call, number, 0, 1);
      announce_weights(call.at, number, 0, 1);
      open_buffer(threads, call.at, call.info);
    }
    if (part != WeightPhase::kPublish) await_weights(threads, call.at, number);
  }

  void send(const CombineCall& call) override {
    if (!call.at.stopped()) cpu::send(call, threads_);
    if (!call.chunk.last) return;
    cast_vote(call.at, kInbox, call.vote, 0, 1);
    announce(call.at, kInbox, Flag::kSent, 0, 1);
  }

  void meet(const CombineCall& call) override {
    SingleThread threads(interrupt_);
    meet_peers(threads, call.at, kInbox);
    count_votes(call.at, kInbox);
  }

  void receive(const CombineCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    if (call.chunk.last) announce(call.at, kInbox, Flag::kOffered, 0, 1);
  }

  void send(const ReturnCall& call) override {
    send_returns(call, 0, 1);
    send(static_cast<const CombineCall&>(call));
  }

  void receive(const ReturnCall& call) override {
    receive_returns(call, 0, 1);
    receive(static_cast<const CombineCall&>(call));
  }

 private:
  int threads_;
  const Interrupt& interrupt_;
};

}  // namespace

std::unique_ptr<Steps> make_steps(const Context& context, const Interrupt& interrupt) {
  return std::make_unique<HostSteps>(context, interrupt);
}

}  // namespace tokenyard::cpu
