// How the host waits: it spins briefly, then sleeps for longer and longer, and lets the user interrupt.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

namespace tokenyard {

using Interrupt = std::function<void()>;

class Waiter {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Waiter(const Interrupt& interrupt, Clock::duration spin = std::chrono::microseconds(500))
      : interrupt_(interrupt), spin_(spin) {}

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // Call between two looks at whatever is awaited.
  void pause() {
    using std::chrono_literals::operator""us;
    const auto now = Clock::now();
    if (now - start_ < spin_) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start_) / 32, 2000us));
    }
    if (interrupt_ && now - last_interrupt_ > 50000us) {
      last_interrupt_ = now;
      interrupt_();
    }
  }

 private:
  const Interrupt& interrupt_;
  Clock::duration spin_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_interrupt_ = start_;
};

}  // namespace tokenyard
