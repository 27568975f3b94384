// Runs a backward pass's exchange calls on the side stream, beside its GEMMs. With no schedule, both contexts
// are the caller's, and nothing else happens.
#pragma once

#include <optional>
#include <vector>

#include "exchange/pipeline/backend.h"
#include "exchange/pipeline/schedule.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

class SideCalls {
 public:
  SideCalls(Exchange& exchange, const std::optional<BackwardSchedule>& schedule, const Context& context);
  SideCalls(const SideCalls&) = delete;
  SideCalls& operator=(const SideCalls&) = delete;
  ~SideCalls();

  // For a call that follows all that the caller's stream has so far.
  const Context& fork();
  void join();

  // The caller's stream. From a fork to a join, its `sms` leaves out those of the side stream.
  const Context& for_gemms() const { return for_gemms_; }

 private:
  void allocate(Tensor& tensor);

  const std::optional<BackwardSchedule>& schedule_;
  const Context& context_;
  WaveSteps* streams_ = nullptr;
  Context side_, for_gemms_;
  bool forked_ = false;

  // The allocator knows only the caller's stream, so what the side stream uses lives until it has joined.
  std::vector<Tensor> kept_;
};

}  // namespace tokenyard
