// The Steps of the CPU back end. Each has finished when it returns.
#include <algorithm>
#include <vector>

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

void publish_weights(const CombineCall& call) {
  publish_own_weights(call, next_weight_call(call.at), 0, 1);
  announce_weights(call, next_weight_call(call.at), 0, 1);
}

// A condition for PeerWait: every peer has sent all of a call's packets.
struct AllTrailers {
  Tag* trailers;
  Tag tag;

  bool missing(int peer) const { return load_acquire(trailers[peer]) < tag; }
};

// A call by packets. If it returns false, the call must take its four steps.
class PacketCall {
 public:
  PacketCall(const Endpoint& at, const CallInfo& info, const Interrupt& interrupt)
      : at_(at), info_(info), interrupt_(interrupt), mailboxes_(at), headers_(at.shape().ranks) {}

  bool run(const DispatchCall& call) {
    if (!TokenPackets(call).takes(call) || !may_start() || !all_agree(call.tokens, call.vote)) return false;
    const CallNumber number = user_number(at_, kOutbox, next_call());
    send_packets(call, mailboxes_);
    if (!all_sent()) return false;
    receive_packets(call, mailboxes_, headers_.data(), number);
    return true;
  }

  bool run(const CombineCall& call) {
    const SumPackets packets(call);
    if (!packets.takes(call) || !may_start() || !packets.takes_route(call)) return false;
    if (call.source_weights) publish_weights(call);
    if (!all_agree(call.tokens, call.vote)) return false;
    if (call.source_weights) at_.state->weight_call = ++at_.own().control().weight_calls;
    send_packets(call, mailboxes_);
    if (!all_sent()) return false;
    receive_packets(call, mailboxes_);
    return true;
  }

 private:
  CallNumber next_call() const { return at_.own().control().calls[info_.box] + 1; }

  bool may_start() const {
    return mailboxes_.usable() && !at_.stopped() && !info_.is_void(at_.own().control().epoch_info);
  }

  template <class Condition>
  bool await(const Condition& condition) const {
    SingleThread threads(interrupt_);
    return await_peers(threads, at_, info_.box, signal_of(next_call(), kUnchecked), condition);
  }

  bool all_agree(int tokens, bool vote) {
    publish_start(at_, info_.box, user_number(at_, info_.box, next_call()));
    mailboxes_.send_header({info_.signature(), static_cast<std::int16_t>(tokens), vote}, 0, 1);
    return await(mailboxes_.all_headers(info_.signature(), headers_.data())) &&
           std::ranges::all_of(headers_, &PacketHeader::agrees);
  }

  bool all_sent() const {
    mailboxes_.send_trailer(0, 1);
    if (!await(AllTrailers{at_.own().trailers(), mailboxes_.tag()})) return false;
    mailboxes_.count_by_packets(info_.box);
    at_.report->any_vote = std::ranges::any_of(headers_, &PacketHeader::vote);
    return true;
  }

  const Endpoint& at_;
  const CallInfo& info_;
  const Interrupt& interrupt_;
  Mailboxes mailboxes_;
  std::vector<PacketHeader> headers_;
};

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
    if (call.chunk.last) announce(call.at, kOutbox, Flag::kSent, 0, 1);
  }

  void meet(const DispatchCall& call) override {
    SingleThread threads(interrupt_);
    plan_receive(threads, call, meet_peers(threads, call.at, kOutbox, call.met_groups));
    count_votes(call.at, kOutbox);
  }

  void receive(const DispatchCall& call) override {
    if (!call.at.stopped()) cpu::receive(call, threads_);
    if (call.chunk.last) announce(call.at, kOutbox, Flag::kOffered, 0, 1);
  }

  void share_weights(const CombineCall& call, WeightPhase part) override {
    SingleThread threads(interrupt_);
    const Tag number = next_weight_call(call.at);
    if (part != WeightPhase::kAwait) {
      publish_weights(call);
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

  bool fused(const DispatchCall& call, int /*waiting_sms*/) override {
    return PacketCall(call.at, call.info, interrupt_).run(call);
  }
  bool fused(const CombineCall& call, int /*waiting_sms*/) override {
    return PacketCall(call.at, call.info, interrupt_).run(call);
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
