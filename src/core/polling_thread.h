// A thread that calls a function twenty times a second, until its std::jthread is destroyed.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core/cleanup_thread.h"

namespace tokenyard {

template <class Look>
std::jthread start_polling_thread(Look look) {
  return std::jthread([look = std::move(look)](const std::stop_token& ending) mutable {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any ended;
    while (
        !ended.wait_for(lock, ending, std::chrono::milliseconds(50), [&] { return ending.stop_requested(); }))
      if (!exiting()) look();
  });
}

}  // namespace tokenyard
