// What a device provides for crossing hosts: a timeline beside the caller's, which is a thread on the CPU and
// a stream on a GPU, and a link.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "exchange/internode/tasks.h"
#include "exchange/protocol/backend.h"
#include "tokenyard/exchange.h"
#include "transport/bootstrap.h"

namespace tokenyard::relay {

class Courier {
 public:
  virtual ~Courier() = default;

  virtual Ledger& ledger() = 0;
  virtual bool sizes_on_host(bool capturing) = 0;

  // Runs or queues a step, on either timeline.
  virtual void run(Chore chore, const Job& job, const Context& context, const Interrupt& interrupt) = 0;
  virtual void run(Move move, const Job& job, const Context& context) = 0;

  // The courier's own context. Its next trip follows what the caller has queued so far.
  virtual Context fork(const Context& caller, bool capturing) = 0;

  // Trips run in the order that they were posted. What the caller queues after `join` follows the job's trip.
  virtual void post(const Job& job, const Context& own, std::function<void()> trip) = 0;
  virtual void join(const Job& job, const Context& caller) = 0;

  // For a trip. `settle` waits until its steps so far have run.
  virtual void transfer(const Shipments& out, const Shipments& in, const Context& own) = 0;
  virtual void settle(const Context& own) = 0;

  // Waits for the trips of eager calls, which keep their deadlines. It never throws.
  virtual void finish() = 0;
};

}  // namespace tokenyard::relay

// Collective. `config` outlives the courier. The rest is as for a Carrier.
namespace tokenyard::cpu {
std::unique_ptr<relay::Courier> make_courier(Bootstrap& bootstrap, const ExchangeConfig& config);
}

namespace tokenyard::gpu {
std::unique_ptr<relay::Courier> make_courier(Bootstrap& bootstrap, const ExchangeConfig& config,
                                             const std::vector<int>& peers, std::int64_t most_bytes);
}
