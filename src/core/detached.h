// Puts a deadline on a call into another library that may never return.
#pragma once

#include <chrono>
#include <future>
#include <thread>
#include <utility>

#include "core/waiter.h"

namespace tokenyard {

// Runs `work` on a thread of its own. After `seconds` that thread is abandoned, so `work` must own all that
// it uses. Returns a future that is ready, or after the deadline one that is not valid.
template <class Work>
auto run_within(double seconds, const Interrupt& interrupt, Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  for (Waiter waiter(interrupt); result.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
       waiter.pause()) {
    if (waiter.seconds() > seconds) return decltype(result)();
  }
  return result;
}

}  // namespace tokenyard
