// The host's side of protocol/sequencing.h. A Sequencer runs or queues the steps of each dispatch and
// combine, in two halves: open and send, then meet and receive. It knows how many calls are between their
// halves.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <optional>
#include <utility>

#include "exchange/runtime/communicator.h"
#include "exchange/runtime/launch_barrier.h"

namespace tokenyard {

// What the second half of a call needs to know of the first.
struct Started {
  std::int64_t call = 0;  // For LaunchBarrier.
  int staging_slot = 0;   // For the relay.
};

class Sequencer {
 public:
  explicit Sequencer(Communicator& communicator) : communicator_(communicator) {}

  Communicator& communicator() const { return communicator_; }
  const Endpoint& at() const { return communicator_.at(); }
  const ExchangeConfig& config() const { return communicator_.config(); }

  // It is unique in the process, and changes whenever routes and pending calls become void.
  std::uint64_t id() const { return id_; }

  // This takes the communicator's lock. All below it need that lock.
  std::optional<int> default_sms() const;

  std::optional<int> chosen_sms() const { return config().sms ? config().sms : fair_share_; }

  // Voids routes and pending calls, for a new connection or placement.
  void begin_epoch();

  bool has_pending() const { return pending_ != decltype(pending_){}; }
  void require_free_buffer(Box box) const;

  // For a split call whose first half was in the capture `first`, if any: whether the context is capturing
  // another graph. Across hosts both halves must be in the same graph, or in none, so there it throws.
  bool finishes_in_another_graph(std::optional<std::uint64_t> first, const Context& context) const;

  // Open and send.
  template <class Call>
  Started start(const Call& call, Box box, const Context& context) {
    return first_half(call, box, may_hold_sms_, context, [&](Steps& steps) { steps.send(call); });
  }

  // Meet and receive. `between` may wait for the counts that meet found, and complete `call`.
  template <class Call, class Between>
  void finish(const Call& call, Box box, Started started, const Context& context, Between between) {
    second_half(call, box, started, may_hold_sms_, context, [&](Steps& steps) {
      between();
      steps.receive(call);
    });
  }

  // The same two, for a caller that sends and receives by itself, on further streams. Those may share a
  // hardware queue with another rank's, so ranks on one GPU always wait for each other on the host.
  template <class Call, class Send>
  Started start_forked(const Call& call, Box box, const Context& context, Send send) {
    return first_half(call, box, false, context, send);
  }
  template <class Call, class Receive>
  void finish_forked(const Call& call, Box box, Started started, const Context& context, Receive receive) {
    second_half(call, box, started, false, context, receive);
  }

  // Any half on this stream counts as forked.
  void set_side_stream(void* stream) { side_stream_ = stream; }

  // Both halves of a call that moves so little that launching its steps one by one would take most of its
  // time. It fuses them if it can. It is for one host alone.
  template <class Call>
  void run_small(const Call& call, Box box, const Context& context) {
    communicator_.errors().warn_of_input_errors();
    run_half(box, 0, may_hold_sms_, context, [&](Steps& steps, const LaunchBarrier& barrier) {
      barrier.before_start();
      const int waiting_sms = connection().timeline->waiting_sms() / connection().windows.processes_on_device;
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

 private:
  const Connection& connection() const { return communicator_.connection(); }

  static void open(Steps& steps, const LaunchBarrier& barrier, const DispatchCall& call);
  static void open(Steps& steps, const LaunchBarrier& barrier, const CombineCall& call);

  template <class Call, class Send>
  Started first_half(const Call& call, Box box, bool may_hold_sms, const Context& context, Send send) {
    communicator_.errors().warn_of_input_errors();
    Started started;
    if (const auto& relay = connection().relay)
      started.staging_slot = relay->free_staging_slot(box, communicator_.capturing(context));
    run_half(box, started.staging_slot, may_hold_sms, context,
             [&](Steps& steps, const LaunchBarrier& barrier) {
               barrier.before_start();
               open(steps, barrier, call);
               send(steps);
               started.call = barrier.after_start();
               ++pending_[box];
             });
    return started;
  }

  template <class Call, class Receive>
  void second_half(const Call& call, Box box, Started started, bool may_hold_sms, const Context& context,
                   Receive receive) {
    run_half(box, started.staging_slot, may_hold_sms, context,
             [&](Steps& steps, const LaunchBarrier& barrier) {
               barrier.before_finish(started.call);
               steps.meet(call);
               receive(steps);
               barrier.after_finish();
               --pending_[box];
             });
  }

  // Orders `body` after the exchange's earlier calls, and stops the exchange if it throws.
  template <class Body>
  void run_half(Box box, int staging_slot, bool may_hold_sms, const Context& given, Body body) {
    const Context context{given.stream, given.sms ? given.sms : chosen_sms(), {}};
    auto steps = make_steps(config().device, context, config().interrupt);
    if (const auto& relay = connection().relay)
      steps = relay->around(std::move(steps), staging_slot, context, communicator_.capturing(context));
    if (connection().timeline->follow(context)) communicator_.join_capture(context);
    const bool forked = side_stream_ == context.stream;
    try {
      body(*steps, LaunchBarrier(connection(), config(), box, may_hold_sms && !forked, context));
    } catch (...) {
      communicator_.abandon_call(std::current_exception(), context);
      throw;
    }
    connection().timeline->mark(context);
    if (!config().device.is_cuda()) communicator_.throw_if_stopped(context);
  }

  Communicator& communicator_;
  std::uint64_t id_ = 0;
  std::array<int, kBoxes> pending_{};
  std::optional<void*> side_stream_;
  std::optional<int> fair_share_;  // Of the SMs, if several ranks of this process share the device.
  bool may_hold_sms_ = false;  // Whether a fused call may keep its blocks resident while it waits for peers.
};

}  // namespace tokenyard
