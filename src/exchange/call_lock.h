// An exchange's lock. A call that waits runs the program's signal handlers, which may use the exchange too.
// So the thread that holds the lock may take it again, and can tell that it has.
#pragma once

#include <functional>
#include <mutex>
#include <utility>

namespace tokenyard {

class CallLock {
 public:
  void lock() {
    mutex_.lock();
    ++depth_;
  }

  bool try_lock() { return mutex_.try_lock() && ++depth_ > 0; }

  void unlock() {
    if (depth_ == 1 && last_) std::exchange(last_, nullptr)();
    --depth_;
    mutex_.unlock();
  }

  // These two are for its holder.
  bool reentered() const { return depth_ > 1; }
  void before_last_unlock(std::function<void()> action) { last_ = std::move(action); }

 private:
  std::recursive_mutex mutex_;
  int depth_ = 0;
  std::function<void()> last_;
};

}  // namespace tokenyard
