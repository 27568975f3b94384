// A barrier on the host among ranks that are threads of one process and share a GPU.
//
// Such ranks may also share a queue on that GPU: the default stream, or a hardware connection. A kernel that
// waits for a rank would then hold up that rank's own kernels, which are behind it in the queue. So these
// ranks wait for each other on the host, and each half of a call is queued only after all that it depends on.
// For any other rank this does nothing.
#pragma once

#include "exchange/runtime/connection.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

class LaunchBarrier {
 public:
  LaunchBarrier(const Connection& connection, const ExchangeConfig& config, Box box, const Context& context);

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
