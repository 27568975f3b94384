// Adds up a rank's counters on the device, over all the windows and placements that it has had.
#pragma once

#include "exchange/membership/setup.h"

namespace tokenyard {

class Counters {
 public:
  explicit Counters(const Shape& shape);

  // Moves what the device has counted to the totals, after what the context has queued.
  void collect(const Connection& connection, const Context& context);

  const Stats& totals() const { return totals_; }

 private:
  Stats totals_;
};

}  // namespace tokenyard
