// Threads that share a GPU may also share a queue on it: the default stream, or a hardware connection. A
// kernel that waits for a rank would then hold up that rank's own kernels, behind it in the queue. Such ranks
// wait for each other on the host, so that each half of a call is queued only after all that it depends on.
#pragma once

#include "exchange/setup.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

class Lockstep {
 public:
  Lockstep(const Connection& connection, const ExchangeConfig& config, const Context& context);

  // Around each half of a call: open and send, then meet and receive.
  void begin_half() const;
  void end_half() const;

 private:
  const Connection& connection_;
  const ExchangeConfig& config_;
  bool counts_;
  bool waits_;
};

}  // namespace tokenyard
