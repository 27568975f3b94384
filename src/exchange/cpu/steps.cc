#include "core/cpu.h"
#include "exchange/backend.h"
#include "exchange/cpu/rows.h"
#include "exchange/cpu/team.h"
#include "exchange/dispatch_plan.h"
#include "exchange/sequencing.h"

namespace tokenyard::cpu {
namespace {

class HostSteps final : public Steps {
 public:
  HostSteps(const Context& context, const Interrupt& interrupt)
      : threads_(threads(context)), interrupt_(interrupt) {}

  void open(const Endpoint& at, Box box) override {
    SoloTeam team(interrupt_);
    open_buffer(team, at, box);
  }

  void send(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::send(call, threads_);
    announce(call.at, kOutbox, Flag::kSent, 0, 1);
  }

  void meet(const DispatchCall& call) override {
    SoloTeam team(interrupt_);
    plan_receive(team, call, meet_peers(team, call.at, kOutbox));
  }

  void receive(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    announce(call.at, kOutbox, Flag::kOffered, 0, 1);
  }

  void send(const CombineCall& call) override {
    if (!call.at.stopped()) cpu::send(call, threads_);
    announce(call.at, kInbox, Flag::kSent, 0, 1);
  }

  void meet(const CombineCall& call) override {
    SoloTeam team(interrupt_);
    meet_peers(team, call.at, kInbox);
  }

  void receive(const CombineCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    announce(call.at, kInbox, Flag::kOffered, 0, 1);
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
