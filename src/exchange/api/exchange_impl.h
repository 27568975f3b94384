// The three objects behind an Exchange, and how they end.
//
// They share one lifetime, which may be longer than the Exchange's: pending calls and captured graphs keep
// them alive too.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "exchange/membership/membership.h"
#include "exchange/pipeline/backend.h"

namespace tokenyard {

class ExchangeImpl : public std::enable_shared_from_this<ExchangeImpl> {
 public:
  // Collective. Call membership.publish() once a shared_ptr owns it.
  ExchangeImpl(RankGroup group, ExchangeConfig config);
  ExchangeImpl(const ExchangeImpl&) = delete;
  ExchangeImpl& operator=(const ExchangeImpl&) = delete;
  ~ExchangeImpl();

  // Exchange's methods of the same names.
  void close(bool throws);
  void release();

  Communicator communicator;  // The connection, the lock and the errors.
  Sequencer sequencer;        // Runs dispatches and combines.
  Membership membership;      // Who takes part.

  std::unique_ptr<WaveSteps> wave_steps;  // From the first pipelined layer on.

 private:
  std::vector<std::exception_ptr> tear_down();
  void tear_down_and_warn() noexcept;
  void warn(const std::exception_ptr& error) const noexcept;
};

}  // namespace tokenyard
