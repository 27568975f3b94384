// A Communicator is one rank's end of an exchange on the host, much as in NCCL. It holds the present
// Connection, and what outlasts a connection: the lock, the errors, the counters and the captured graphs.
//
// It makes no collective step, and does not know who takes part. Sequencer runs calls on it, and Membership
// gives it its connections.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "exchange/runtime/call_lock.h"
#include "exchange/runtime/captured_graphs.h"
#include "exchange/runtime/connection.h"
#include "exchange/runtime/counters.h"
#include "exchange/runtime/error_state.h"
#include "exchange/runtime/stop_group.h"
#include "placement/placement.h"

namespace tokenyard {

class Communicator {
 public:
  using Lock = std::unique_lock<CallLock>;

  // Until connect(), only config() may be used.
  explicit Communicator(ExchangeConfig config);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Its `interrupt` is the caller's, extended to end a wait once the exchange is closing.
  const ExchangeConfig& config() const { return config_; }
  const Connection& connection() const { return connection_; }
  const Endpoint& at() const { return connection_.at; }
  Timeline& timeline() const { return *connection_.timeline; }
  StopGroup& stop_group() { return *stop_group_; }

  // ---- Locking. Each of these refuses more than the one before it. ----

  Lock try_lock() { return {*lock_, std::try_to_lock}; }
  Lock lock() { return Lock(*lock_); }
  Lock lock_to_read();  // Refuses a closed exchange. A signal handler may take it during a call.
  Lock lock_open();     // Refuses that signal handler too.
  Lock enter(const Context& context);  // Refuses a stopped exchange too. Every dispatch and combine takes it.

  // Calls are refused from now on, and one that is waiting throws. It needs no lock.
  void begin_closing() { closing_ = true; }
  bool closing() const { return closing_; }

  // ---- Exchange's methods of the same names. They take the lock themselves, and all below them need it.
  // ----

  void check(const Context& context);
  void set_status(const Tensor& status);
  Stats stats(bool reset, const Context& context);
  std::int64_t network_bytes();
  void set_sms(std::optional<int> sms);

  // ---- Graphs, and waiting on the host ----

  const CapturedGraphs& graphs() const { return graphs_; }
  bool capturing(const Context& context) const { return timeline().capturing(context); }
  void refuse_capture(const char* call, const Context& context) const;
  void join_capture(const Context& context);

  // Waits for what a call has queued so far, so that the report is complete. Throws if the exchange stops.
  void drain(const Context& context);

  // Waits for every call, on any stream, whether or not the exchange has stopped.
  void wait_for_all_calls(const Context& context);

  // ---- Stopping. These are in stopping.cc. ----

  ErrorState& errors() { return errors_; }
  bool has_stopped() const;

  // The first throws why this exchange has stopped, if it has. The second also stops it, if another exchange
  // of its StopGroup has lost a peer.
  void throw_own_stop();
  void throw_if_stopped(const Context& context);

  // Stops this exchange if another of its StopGroup has lost a peer. It throws only during a capture.
  void stop_with_group(const Context& context);

  // Stops this exchange, and waits for its calls. Peers that wait for it stop at once, with the same fault.
  void stop_with(const Fault& fault, const Context& context);

  // For a call that threw half way, and so has left the ranks out of step.
  void abandon_call(const std::exception_ptr& cause, const Context& context);

  // An error that the caller has not seen yet, or null. No kernel may be running.
  std::exception_ptr take_uncollected();

  // ---- Changing the connection. No call may be running. ----

  bool is_connected() const { return connection_.timeline != nullptr; }
  void connect(const RankGroup& group, Connection first);

  // Call it after each new connection or placement, before any call uses it.
  void begin_epoch(const Placement& placement);

  // Adds the window's counters to the totals. Call it before the window or the placement changes.
  void collect_counters(const Context& context) { counters_.collect(connection_, context); }

  // Before the ranks set up again without `excluded`: collects the counters, and ends the relay.
  void retire_connection(const std::vector<int>& excluded, const Context& context);

  // Graphs stay valid if there is one host, and `same_groups` says that their kernels' arguments still hold.
  void replace_connection(Connection fresh, bool same_groups);

  // Waits for the queued calls and frees the connection. Returns the errors that nobody has collected.
  std::vector<std::exception_ptr> disconnect();

 private:
  ExchangeConfig ending_waits_on_close(ExchangeConfig config);
  void stop_other_exchanges(const std::exception_ptr& cause);

  std::atomic<bool> closing_{false};
  bool cut_short_ = false;  // Whether close() has interrupted a wait.
  ExchangeConfig config_;
  Connection connection_;
  ErrorState errors_;
  Counters counters_;
  Tensor status_;
  CapturedGraphs graphs_;
  std::shared_ptr<CallLock> lock_ = std::make_shared<CallLock>();  // Shared with the graphs' launchers.
  std::unique_ptr<StopGroup> stop_group_;  // Last, because other threads find the exchange through it.
};

}  // namespace tokenyard
