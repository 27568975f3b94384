// Turns the errors that kernels have found on the device into exceptions and warnings.
//
// There are two kinds. A fault, such as a lost peer, stops the exchange, and every later call throws it. An
// input error, which is a bad id or an overflow, turns some tokens into NaN, and the exchange goes on.
#pragma once

#include <exception>

#include "exchange/runtime/connection.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

class ErrorState {
 public:
  ErrorState(const Connection& connection, const ExchangeConfig& config);

  // For a call that threw half way. The ranks are out of step, so the exchange stops.
  void abandon(const std::exception_ptr& cause, const Context& context);

  void throw_if_stopped();

  // Whether the caller has been told that the exchange has stopped.
  bool has_thrown() const { return stop_ != nullptr; }

  // Forgets why the exchange had stopped, once it has fresh windows.
  void resume(const Context& context);

  // Only check() may throw an input error: a call that threw on one rank alone would put the ranks out of
  // step.
  void warn_of_input_errors();

  // Throws one input error, which is then forgotten. No kernel may be running.
  void throw_input_error(const Context& context);

  // The same, but it returns the error or null, and leaves the status as it is.
  std::exception_ptr take_input_error();

 private:
  std::string describe_bad_id(std::int64_t id) const;
  [[noreturn]] void throw_fault(const Report& report) const;
  void update_status(const Context& context) const;

  const Connection& connection_;
  const Endpoint& at_;
  const ExchangeConfig& config_;
  std::exception_ptr stop_;
  bool warned_of_id_ = false;
  bool warned_of_overflow_ = false;
};

}  // namespace tokenyard
