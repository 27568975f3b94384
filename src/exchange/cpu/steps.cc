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
    at.report->any_vote |= (box == kOutbox ? at.notices_from(peer) : at.own_box()).votes(box)[peer];
}

class HostSteps final : public Steps {
 public:
  HostSteps(const Context& context, const Interrupt& interrupt)
      : threads_(threads(context)), interrupt_(interrupt) {}

  void open(const Endpoint& at, const Intent& intent) override {
    SoloTeam team(interrupt_);
    open_buffer(team, at, intent);
  }

  void stop(const Endpoint& at, const Fault& fault) override { tokenyard::stop(at, kOutbox, fault); }

  void send(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::send(call, threads_);
    cast_vote(call.at, kOutbox, call.vote, 0, 1);
    announce(call.at, kOutbox, Flag::kSent, 0, 1);
  }

  void meet(const DispatchCall& call) override {
    SoloTeam team(interrupt_);
    plan_receive(team, call, meet_peers(team, call.at, kOutbox));
    count_votes(call.at, kOutbox);
  }

  void receive(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    if (call.pass.last) announce(call.at, kOutbox, Flag::kOffered, 0, 1);
  }

  void weigh(const CombineCall& call, Weighing part) override {
    SoloTeam team(interrupt_);
    const CallNumber number = next_weighing(call.at);
    if (part != Weighing::kAwait) {
      publish_own_weights(call, number, 0, 1);
      announce_weights(call.at, number, 0, 1);
      open_buffer(team, call.at, call.intent);
    }
    if (part != Weighing::kPublish) await_weights(team, call.at, number);
  }

  void send(const CombineCall& call) override {
    if (!call.at.stopped()) cpu::send(call, threads_);
    if (!call.pass.last) return;
    cast_vote(call.at, kInbox, call.vote, 0, 1);
    announce(call.at, kInbox, Flag::kSent, 0, 1);
  }

  void meet(const CombineCall& call) override {
    SoloTeam team(interrupt_);
    meet_peers(team, call.at, kInbox);
    count_votes(call.at, kInbox);
  }

  void receive(const CombineCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    if (call.pass.last) announce(call.at, kInbox, Flag::kOffered, 0, 1);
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
