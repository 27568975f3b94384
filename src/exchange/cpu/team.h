#pragma once

#include "core/waiter.h"

namespace tokenyard::cpu {

// The team of routing/plan.h and exchange/sequencing.h, as one thread.
class SoloTeam : public Waiter {
 public:
  using Waiter::Waiter;

  static int lane() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static bool any(bool flag) { return flag; }
  static int exclusive_sum(int value, int& total) {
    total = value;
    return 0;
  }
};

}  // namespace tokenyard::cpu
