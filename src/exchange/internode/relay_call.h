// A RelayCall is the part of one dispatch or combine that runs on the RelayExecutor: its transfers, and the
// calls that this rank makes in its relay windows.
#pragma once

#include <vector>

#include "exchange/internode/executor.h"

namespace tokenyard::internode {

// The ranks at the other ends of a rank's messages.
struct Partners {
  std::vector<int> relays;   // By remote host.
  std::vector<int> sources;  // By relay window.
};

// The chunks that cover `tokens`, the last of which has no end. There is one unless the job is sized on the
// host.
std::vector<Chunk> chunks_over(const Job& job, int tokens);

class RelayCall {
 public:
  RelayCall(const Job& job, const Partners& partners, RelayExecutor& executor, Device device, Context own);

  // The relay windows' calls take their types and formats from this rank's own.
  void dispatch(const RowShape& shape);
  void combine(Format format, DType dtype);

 private:
  struct Parts {
    bool values = false, experts = false, header = false, rows = false;
  };

  bool learn_sizes();
  std::vector<Chunk> chunks() const;
  Transfers transfers(bool outgoing, Parts parts) const;
  void send_to_relays(Parts parts);
  void run(Task task);
  void sum(int window, Format format, DType dtype);

  Job job_;
  const Partners& partners_;
  RelayExecutor& executor_;
  Device device_;
  Context own_;
  std::vector<MessageHeader> sent_, arrived_;  // As far as the host knows.
};

}  // namespace tokenyard::internode
