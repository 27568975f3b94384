// The host's side of sequencing.h: it runs each half of a call in turn, and knows what is pending.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "exchange/membership/setup.h"
#include "exchange/runtime/call_lock.h"
#include "exchange/runtime/counters.h"
#include "exchange/runtime/error_state.h"
#include "exchange/runtime/launch_barrier.h"
#include "exchange/runtime/stop_group.h"

namespace tokenyard {

// What the second half of a call needs to know of the first.
struct Started {
  std::int64_t call = 0;  // For LaunchBarrier.
  int staging_slot = 0;   // For the relay.
};

class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  Sequencer(RankGroup group, ExchangeConfig config);
  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;
  ~Sequencer();

  const Endpoint& at() const { return connection_.at; }
  const ExchangeConfig& config() const { return config_; }
  const Connection& connection() const { return connection_; }
  std::int64_t network_bytes();

  // It changes whenever routes and pending calls become void.
  std::uint64_t id() const { return id_; }

  void check(const Context& context);
  void set_sms(std::optional<int> sms);
  std::optional<int> default_sms();
  void set_status(const Tensor& status);
  Stats stats(bool reset, const Context& context);

  // The open exchanges that this rank has made on the group, this one included, the oldest first.
  std::vector<std::shared_ptr<Sequencer>> siblings() const { return stop_group_.all(); }

  // These two are in closing.cc.
  void close(bool throws);
  void release();

  // These are in regroup.cc, recovery.cc and rebalance.cc.
  void exclude(const std::vector<int>& ranks, const Context& context);
  std::vector<int> recover(std::optional<double> timeout, const Context& context);
  void rebalance(const ExpertsByRank& placement, const WeightMove& move, const Context& context);

  // Serialises calls, and refuses them once the exchange has closed or stopped. All below needs this lock.
  std::unique_lock<CallLock> enter(const Context& context);

  void require_free_buffer(Box box) const;
  bool capturing(const Context& context) const { return connection_.timeline->capturing(context); }

  // For a split call whose first half was in the capture `first`, if any. Across hosts it refuses another.
  bool finishes_in_another_graph(std::optional<std::uint64_t> first, const Context& context) const;

  // The graph that the context is capturing holds `object` for as long as it can run. It is in closing.cc.
  void give_to_graph(std::shared_ptr<void> object, const Context& context);

  // Open and send.
  template <class Call>
  Started start(const Call& call, Box box, const Context& context) {
    errors_.warn_of_input_errors();
    Started started;
    if (connection_.relay)
      started.staging_slot = connection_.relay->free_staging_slot(box, capturing(context));
    run_half(box, started.staging_slot, context, [&](Steps& steps, const LaunchBarrier& barrier) {
      barrier.before_start();
      open(steps, barrier, call);
      steps.send(call);
      started.call = barrier.after_start();
      ++pending_[box];
    });
    return started;
  }

  // Meet and receive. `between` may wait for what meet found, and complete `call`.
  template <class Call, class Between>
  void finish(const Call& call, Box box, Started started, const Context& context, Between between) {
    run_half(box, started.staging_slot, context, [&](Steps& steps, const LaunchBarrier& barrier) {
      barrier.before_finish(started.call);
      steps.meet(call);
      between();
      steps.receive(call);
      barrier.after_finish();
      --pending_[box];
    });
  }

  // Both halves of a call that moves so little that launching its steps one by one would take most of its
  // time. It is for one host alone.
  template <class Call>
  void run_small(const Call& call, Box box, const Context& context) {
    errors_.warn_of_input_errors();
    run_half(box, 0, context, [&](Steps& steps, const LaunchBarrier& barrier) {
      barrier.before_start();
      const int waiting_sms = connection_.timeline->waiting_sms() / connection_.windows.processes_on_device;
      const bool done = may_hold_sms_ && !barrier.waits() && steps.fused(call, waiting_sms);
      if (!done) {
        open(steps, barrier, call);
        steps.send(call);
      }
      barrier.before_finish(barrier.after_start());
      if (!done) {
        steps.meet(call);
        steps.receive(call);
      }
      barrier.after_finish();
    });
  }

  // Waits on the host for all that is queued so far, so that the report is complete.
  void drain(const Context& context);

 private:
  static void open(Steps& steps, const LaunchBarrier& barrier, const DispatchCall& call);
  static void open(Steps& steps, const LaunchBarrier& barrier, const CombineCall& call);

  template <class Body>
  void run_half(Box box, int staging_slot, const Context& given, Body body) {
    const Context context{given.stream, given.sms ? given.sms : chosen_sms(), {}};
    auto steps = make_steps(config_.device, context, config_.interrupt);
    if (connection_.relay)
      steps = connection_.relay->around(std::move(steps), staging_slot, context, capturing(context));
    if (connection_.timeline->follow(context)) join_capture(context);
    try {
      body(*steps, LaunchBarrier(connection_, config_, box, context));
    } catch (...) {
      abandon(std::current_exception(), context);
      throw;
    }
    connection_.timeline->mark(context);
    if (!config_.device.is_cuda()) throw_if_stopped(context);
  }

  std::optional<int> chosen_sms() const { return config_.sms ? config_.sms : fair_share_; }

  // A signal handler may take the first of these during a call, to read. The second refuses that.
  std::unique_lock<CallLock> lock_to_read();
  std::unique_lock<CallLock> lock_open();
  void refuse_capture(const char* call, const Context& context) const;
  void begin_epoch();

  // These are in regroup.cc.
  Purpose purpose_of(const char* call, Purpose::Kind kind) const;
  void wait_for_all_calls(const Context& context);
  void stop_with(const Fault& fault, const Context& context);
  Interrupt stop_if_kept_waiting(const Context& context);
  std::array<CallNumber, kBoxes> calls_started_by(int rank, const Context& context) const;
  static Interrupt watch_for_calls(const RankGroup& group, Device device, const Context& context);
  void rejoin(Bootstrap& bootstrap, const Context& context);
  void reconnect(Bootstrap& bootstrap, const Placement& placement, int switches, const Context& context);

  class Recovery;
  void move_weights(Bootstrap& bootstrap, const WeightMove& move, std::unique_lock<CallLock>& lock,
                    const Context& context);

  ExchangeConfig ending_waits_on_close(ExchangeConfig config);
  void abandon(const std::exception_ptr& cause, const Context& context);
  void throw_if_stopped(const Context& context);
  void throw_own_stop();
  void stop_siblings(const std::exception_ptr& cause);
  void stop_for_sibling(const Context& context);

  // These are in closing.cc.
  struct Captured;
  std::shared_ptr<class Launches> launches_of(const Context& context) const;
  void join_capture(const Context& context);
  void make_graphs_stale();
  void replace_connection(Connection fresh);  // No call may be running.
  std::exception_ptr take_uncollected();
  void warn(const std::exception_ptr& error) const noexcept;
  std::vector<std::exception_ptr> tear_down();
  void tear_down_and_warn() noexcept;

  std::atomic<bool> closing_{false};
  bool cut_short_ = false;  // Whether close() has interrupted a wait.
  std::uint64_t id_ = 0;
  std::uint32_t epoch_ = kFirstEpoch;
  RankGroup group_;
  ExchangeConfig config_;
  Connection connection_;
  const int origin_;  // The number of its first set-up, by which the ranks know it.
  ErrorState errors_;
  Counters counters_;
  Tensor status_;
  std::vector<int> being_excluded_;  // By an attempt that timed out.
  bool recovered_ = false;           // Whether this epoch began with recover().
  bool closed_by_peer_ = false;      // So recover() leaves it as it is.
  bool refused_alone_ = false;       // Whether no peer came to the last rebalance, which had a bad argument.
  int switches_ = 0;                 // Of placement.
  std::optional<Placement> unfinished_;  // Of a rebalance that failed here, but perhaps not on every rank.
  std::optional<int> fair_share_;
  bool may_hold_sms_ = false;  // While it waits for peers.
  std::array<int, kBoxes> pending_{};
  std::weak_ptr<Captured> captured_;                                       // By graphs that are valid.
  std::shared_ptr<CallLock> shared_mutex_ = std::make_shared<CallLock>();  // With graphs' launchers.
  CallLock& mutex_ = *shared_mutex_;
  StopGroup stop_group_;  // Last, because other threads find the exchange through it.
};

}  // namespace tokenyard
