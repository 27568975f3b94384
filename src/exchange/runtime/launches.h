// What a GraphLauncher holds for its graph: the objects that the graph must keep alive, and the exchanges
// whose calls it has captured. Each launch takes those exchanges' locks, and is ordered like one call on
// each.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "exchange/protocol/backend.h"
#include "exchange/runtime/call_lock.h"

namespace tokenyard {

class Launches {
 public:
  // Null if that capture has no launcher on that device.
  static std::shared_ptr<Launches> of(std::uint64_t capture, Device device);

  Launches() = default;
  Launches(const Launches&) = delete;
  Launches& operator=(const Launches&) = delete;
  ~Launches();

  // These two are for the capture. After `order`, a launch counts as one call on that exchange.
  void keep(std::shared_ptr<void> object);
  void order(std::shared_ptr<CallLock> lock, std::shared_ptr<Timeline> timeline);

  bool empty() const { return empty_; }
  void run(const std::function<void()>& launch, const Context& context) const;

 private:
  struct Ordered {
    std::shared_ptr<CallLock> lock;
    std::shared_ptr<Timeline> timeline;
  };

  std::mutex mutex_;  // Several threads may take part in a capture.
  std::atomic<bool> empty_{true};
  std::vector<std::shared_ptr<void>> kept_;
  std::map<std::uint64_t, Ordered> exchanges_;  // By their locks' numbers.
  mutable std::shared_ptr<void> mark_;          // Their locks guard it.
};

}  // namespace tokenyard
