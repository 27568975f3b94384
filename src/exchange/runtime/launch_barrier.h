// A barrier on the host among ranks that are threads of one process and share a GPU.
//
// CUDA does not promise that streams run side by side. The ranks may share a queue, and the driver may order
// all that follows some call of its own, such as an allocation, after all that came before. A kernel that
// waits for a rank would then hold up that rank's own kernels. So these ranks wait for each other on the
// host, and each half of a call is queued only after all that it depends on. For any other rank this does
// nothing.
#pragma once

#include "exchange/runtime/connection.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

class LaunchBarrier {
 public:
  // Ranks that `may_hold_sms` stand for ranks with a GPU each, and wait only where they must.
  LaunchBarrier(const Connection& connection, const ExchangeConfig& config, Box box, bool may_hold_sms,
                const Context& context);

  // Whether this rank must wait on the host between a call's halves.
  bool waits() const { return waits_; }

  void before_start() const;

  // Returns the call's number, for before_finish.
  std::int64_t after_start() const;
  void before_finish(std::int64_t call) const;
  void after_finish() const;

  // Within a half, between a step and one that waits for the peers' same step. It counts as a call.
  void arrive_and_wait() const;

 private:
  Window::Progress& progress(int rank) const { return connection_.windows.by_rank[rank]->progress; }

  void require_same_order(int other) const;

  template <class Reached>
  void await_neighbours(Reached reached) const;

  const Connection& connection_;
  const ExchangeConfig& config_;
  Box box_;
  bool counts_;
  bool waits_;
};

}  // namespace tokenyard
