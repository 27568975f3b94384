// Kernels count rows, bytes and waiting time in the window. This adds those counts up on the host, over all
// the windows and placements that a rank has had.
#pragma once

#include <utility>
#include <vector>

#include "exchange/runtime/connection.h"

namespace tokenyard {

class Counters {
 public:
  // Sets the totals to zero.
  void reset(const Shape& shape);

  // The window counts rows by group. From now on, these are the experts of the groups.
  void set_local_experts(std::vector<int> experts) { local_experts_ = std::move(experts); }

  // Moves what the device has counted to the totals, after what the context has queued.
  void collect(const Connection& connection, const Context& context);

  const Stats& totals() const { return totals_; }

 private:
  std::vector<int> local_experts_;
  Stats totals_;
};

}  // namespace tokenyard
