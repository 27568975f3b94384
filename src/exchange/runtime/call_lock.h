// An exchange's lock. A call that waits runs the program's signal handlers, which may use the exchange too.
// So the thread that holds the lock may take it again, and can tell that it has.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

#include "tokenyard/errors.h"

namespace tokenyard {

class CallLock {
 public:
  void lock() {
    mutex_.lock();
    ++depth_;
  }

  bool try_lock() { return mutex_.try_lock() && ++depth_ > 0; }

  void unlock() {
    while (depth_ == 1 && last_) std::exchange(last_, nullptr)();
    --depth_;
    mutex_.unlock();
  }

  // Whoever takes several takes them in the order of these, which is the order in which they were made.
  std::uint64_t number() const { return number_; }

  // These three are for its holder.
  bool reentered() const { return depth_ > 1; }
  void refuse_reentry() const {
    if (!reentered()) return;
    throw ValueError(
        "This thread is already in a call on this Exchange. A signal handler may use only close(), check(), "
        "stats() and the attributes. Raise an exception from it, and make the call where that is caught.");
  }
  void before_last_unlock(std::function<void()> action) { last_ = std::move(action); }

 private:
  static inline std::atomic<std::uint64_t> made_{0};

  std::uint64_t number_ = ++made_;
  std::recursive_mutex mutex_;
  int depth_ = 0;
  std::function<void()> last_;
};

}  // namespace tokenyard
