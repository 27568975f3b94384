// What an exchange owes to the CUDA graphs that have captured its calls.
//
// A graph's kernels have the addresses of a window, a report and a status, so the graph keeps those alive.
// While a graph is valid, it keeps the whole exchange alive. It becomes stale when the exchange closes, or
// moves to a window that the graph cannot use. Then it keeps only the memory, and its window is marked, so
// that each call in it writes NaN and reports why.
#pragma once

#include <exception>
#include <memory>

#include "exchange/runtime/call_lock.h"
#include "exchange/runtime/connection.h"

namespace tokenyard {

class Launches;

// The exchange's lock guards it.
class CapturedGraphs {
 public:
  CapturedGraphs(const Connection& connection, Device device) : connection_(connection), device_(device) {}

  bool any_valid() const { return !captured_.expired(); }

  // For an exchange's first call in the capture that the context is part of. The graph then keeps `exchange`
  // and `status` alive, and its launches are ordered among the exchange's other calls.
  void join_capture(std::shared_ptr<void> exchange, const Tensor& status,
                    const std::shared_ptr<CallLock>& lock, const Context& context);

  // The graph that the context is capturing holds `object` for as long as it can run.
  void give_to_graph(std::shared_ptr<void> object, const Context& context) const;

  // Makes every graph so far stale. No call may be running.
  void make_stale();

 private:
  struct Captured;

  std::shared_ptr<Launches> launches_of(const Context& context) const;

  const Connection& connection_;
  Device device_;
  std::weak_ptr<Captured> captured_;  // By the graphs that are valid.
};

// The error of a graph that was replayed after its exchange had closed, or null. It is given only once.
std::exception_ptr take_stale_replay(Timeline& timeline);

}  // namespace tokenyard
