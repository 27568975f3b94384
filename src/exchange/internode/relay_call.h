// One call's work on the courier's timeline: its transfers, and its mirrors' calls.
#pragma once

#include <vector>

#include "exchange/internode/executor.h"

namespace tokenyard::relay {

// The ranks at the other ends of a rank's parcels.
struct Partners {
  std::vector<int> relays;   // By remote.
  std::vector<int> sources;  // By mirror.
};

// The passes that cover `tokens`, the last of which has no end. There is one unless the job is sized on the
// host.
std::vector<Pass> passes_over(const Job& job, int tokens);

class Trip {
 public:
  Trip(const Job& job, const Partners& partners, Courier& courier, Device device, Context own);

  // The mirrors' calls take their types and formats from this rank's own.
  void dispatch(const RowShape& shape);
  void combine(Format format, DType dtype);

 private:
  struct Parts {
    bool values = false, experts = false, header = false, rows = false;
  };

  bool learn_sizes();
  std::vector<Pass> passes() const;
  Shipments shipments(bool outgoing, Parts parts) const;
  void deliver(Parts parts);
  void run(Chore chore);
  void sum(int mirror, Format format, DType dtype);

  Job job_;
  const Partners& partners_;
  Courier& courier_;
  Device device_;
  Context own_;
  std::vector<ParcelHeader> sent_, arrived_;  // As far as the host knows.
};

}  // namespace tokenyard::relay
