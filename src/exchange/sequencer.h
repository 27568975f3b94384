// The host's side of sequencing.h: it runs each half of a call in turn, and knows what is pending.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>

#include "exchange/counters.h"
#include "exchange/findings.h"
#include "exchange/lockstep.h"
#include "exchange/setup.h"

namespace tokenyard {

// What the second half of a call needs to know of the first.
struct Started {
  std::int64_t call = 0;  // For Lockstep.
  int berth = 0;          // For the relay.
};

class Sequencer {
 public:
  Sequencer(RankGroup group, ExchangeConfig config);

  const Endpoint& at() const { return connection_.at; }
  const ExchangeConfig& config() const { return config_; }
  const Connection& connection() const { return connection_; }
  std::int64_t network_bytes();

  // It changes whenever routes and pending calls become void.
  std::uint64_t id() const { return id_; }

  void check(const Context& context);
  void close();
  void set_sms(std::optional<int> sms);
  std::optional<int> default_sms();
  void set_status(const Tensor& status);
  Stats stats(bool reset, const Context& context);

  // These two are in regroup.cc.
  void exclude(const std::vector<int>& ranks, const Context& context);
  void rebalance(const ExpertsByRank& placement, const WeightMove& move, const Context& context);

  // Serialises calls, and refuses them once the exchange has closed or stopped. All below needs this lock.
  std::unique_lock<std::mutex> enter(const Context& context);

  void require_free_buffer(Box box) const;
  bool capturing(const Context& context) const { return connection_.timeline->capturing(context); }

  // Open and send.
  template <class Call>
  Started start(const Call& call, Box box, const Context& context) {
    findings_.warn_of_mistakes();
    Started started{.berth = connection_.relay ? connection_.relay->free_berth(box, capturing(context)) : 0};
    run_half(box, started.berth, context, [&](Steps& steps, const Lockstep& lockstep) {
      lockstep.before_start();
      open(steps, lockstep, call);
      steps.send(call);
      started.call = lockstep.after_start();
      ++pending_[box];
    });
    return started;
  }

  // Meet and receive. `between` may wait for what meet found, and complete `call`.
  template <class Call, class Between>
  void finish(const Call& call, Box box, Started started, const Context& context, Between between) {
    run_half(box, started.berth, context, [&](Steps& steps, const Lockstep& lockstep) {
      lockstep.before_finish(started.call);
      steps.meet(call);
      between();
      steps.receive(call);
      lockstep.after_finish();
      --pending_[box];
    });
  }

  // Both halves of a call that moves so little that launching its steps one by one would take most of its
  // time. It is for one host alone.
  template <class Call>
  void run_small(const Call& call, Box box, const Context& context) {
    findings_.warn_of_mistakes();
    run_half(box, 0, context, [&](Steps& steps, const Lockstep& lockstep) {
      lockstep.before_start();
      const int waiting_sms = connection_.timeline->waiting_sms() / connection_.windows.processes_on_device;
      const bool done = may_hold_sms_ && !lockstep.waits() && steps.whole(call, waiting_sms);
      if (!done) {
        open(steps, lockstep, call);
        steps.send(call);
      }
      lockstep.before_finish(lockstep.after_start());
      if (!done) {
        steps.meet(call);
        steps.receive(call);
      }
      lockstep.after_finish();
    });
  }

  // Waits on the host for all that is queued so far, so that the report is complete.
  void drain(const Context& context);

 private:
  static void open(Steps& steps, const Lockstep& lockstep, const DispatchCall& call);
  static void open(Steps& steps, const Lockstep& lockstep, const CombineCall& call);

  template <class Body>
  void run_half(Box box, int berth, const Context& given, Body body) {
    const Context context{given.stream, given.sms ? given.sms : chosen_sms(), {}};
    auto steps = make_steps(config_.device, context, config_.interrupt);
    if (connection_.relay)
      steps = connection_.relay->around(std::move(steps), berth, context, capturing(context));
    connection_.timeline->follow(context);
    try {
      body(*steps, Lockstep(connection_, config_, box, context));
    } catch (...) {
      connection_.timeline->mark(context);
      findings_.abandon(std::current_exception(), context);
      throw;
    }
    connection_.timeline->mark(context);
    if (!config_.device.is_cuda()) findings_.throw_if_stopped();
  }

  std::optional<int> chosen_sms() const { return config_.sms ? config_.sms : fair_share_; }

  std::unique_lock<std::mutex> lock_open();
  void refuse_capture(const char* call, const Context& context) const;
  void begin_epoch();
  void wait_for_all_calls(const Context& context);
  void reconnect(Bootstrap& bootstrap, const Roster& roster, const Context& context);

  std::uint64_t id_ = 0;
  std::uint32_t epoch_ = kFirstEpoch;
  RankGroup group_;
  ExchangeConfig config_;
  Connection connection_;
  Findings findings_;
  Counters counters_;
  Tensor status_;
  std::vector<int> being_excluded_;  // By an attempt that timed out.
  std::optional<int> fair_share_;
  bool may_hold_sms_ = false;  // While it waits for peers.
  std::array<int, kBoxes> pending_{};
  std::mutex mutex_;
};

}  // namespace tokenyard
