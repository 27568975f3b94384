// One dispatch and its combine on a rank that owns every expert. It needs no set-up: its window is scratch
// memory from the caller's allocator, holding a few bytes a slot.
#pragma once

#include <memory>
#include <optional>

#include "exchange/backend.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

class LocalExchange {
 public:
  LocalExchange(const ExchangeConfig& config, const Context& context);

  // It has no outbox to quantise into, so options.format must be that of x.
  Dispatched dispatch(const Values& x, const Tensor& topk_ids, const Tensor& topk_weights,
                      const DispatchOptions& options);
  Tensor combine(const Tensor& y, const Route& route, const CombineOptions& options);

 private:
  const Context& context_;
  Device device_;
  Endpoint at_;
  Tensor window_;
  Interrupt no_interrupt_;
  std::unique_ptr<Steps> steps_;
};

}  // namespace tokenyard
