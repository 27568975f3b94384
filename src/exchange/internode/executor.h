// What a back end provides for crossing hosts. A RelayExecutor runs relay calls beside the caller's work: on
// a thread of its own on the CPU, and on a stream of its own on a GPU. It also owns the link.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "exchange/internode/tasks.h"
#include "exchange/protocol/backend.h"
#include "tokenyard/exchange.h"
#include "transport/bootstrap.h"

namespace tokenyard::internode {

class RelayExecutor {
 public:
  virtual ~RelayExecutor() = default;

  virtual RelayReport& report() = 0;
  virtual Sizing sizing(bool capturing) = 0;

  // Runs or queues a task, in the caller's context or in the executor's own.
  virtual void run(Task task, const Job& job, const Context& context, const Interrupt& interrupt) = 0;
  virtual void run(RowTask task, const Job& job, const Context& context) = 0;

  // An executor may hold tasks back, to run several as one kernel. It then takes a dispatch's open and send
  // too, and returns true. The caller flushes its tasks before any step of the host's, unless a relay call is
  // next.
  virtual bool open_and_send(const DispatchCall& /*call*/) { return false; }
  virtual void flush(const Job& /*job*/, const Context& /*context*/) {}

  // The executor's own context. Its next relay call follows what the caller has queued so far.
  virtual Context fork(const Context& caller, bool capturing) = 0;

  // Relay calls run in the order that they were posted. What the caller queues after `join` follows the
  // job's.
  virtual void post(const Job& job, const Context& own, std::function<void()> relay_call) = 0;
  virtual void join(const Job& job, const Context& caller) = 0;

  // For a relay call. `synchronize` waits on the host until its steps so far have run.
  virtual void send_recv(const Job& job, const Transfers& out, const Transfers& in, const Context& own) = 0;
  virtual void synchronize(const Context& own) = 0;

  // Waits for the relay calls of eager calls, which keep their deadlines. It never throws.
  virtual void finish() = 0;
};

}  // namespace tokenyard::internode

// Collective. `config` outlives the executor. `peers` are as for a Transport, and no message has more than
// `most_bytes`.
namespace tokenyard::cpu {
std::unique_ptr<internode::RelayExecutor> make_relay_executor(Bootstrap& bootstrap,
                                                              const ExchangeConfig& config);
}

namespace tokenyard::gpu {
std::unique_ptr<internode::RelayExecutor> make_relay_executor(Bootstrap& bootstrap,
                                                              const ExchangeConfig& config,
                                                              const std::vector<int>& peers,
                                                              std::int64_t most_bytes);
}
