// Lets the CPU run the code that is written for a block of GPU threads.
#pragma once

#include <cstdint>
#include <utility>

#include "core/portable.h"
#include "core/waiter.h"

namespace tokenyard::cpu {

// The `Threads` of layout/plan.h and protocol/peer_wait.h, as one thread.
class SingleThread : public Waiter {
 public:
  using Waiter::Waiter;

  static int lane() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static bool any(bool flag) { return flag; }
  template <class Body>
  static void for_each_bit(std::uint32_t bits, int key, int first, Body body) {
    for (; bits != 0; bits &= bits - 1) body(key, lowest_bit(bits), first++);
  }
  static int exclusive_sum(int value, int& total) {
    total = value;
    return 0;
  }

  std::int64_t lap() {
    const auto now = static_cast<std::int64_t>(seconds() * 1e9);
    return now - std::exchange(last_lap_, now);
  }

 private:
  std::int64_t last_lap_ = 0;
};

}  // namespace tokenyard::cpu
