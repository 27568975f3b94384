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
  RelayCall(const Job& job, const Partners& partners, RelayExecutor& executor, Context own);

  void dispatch();
  void combine();

 private:
  bool learn_sizes();
  std::vector<Chunk> chunks() const;
  MessageView message(bool outgoing, int index) const;
  Transfers transfers(bool outgoing) const;
  void run(Task task);

  Job job_;
  const Partners& partners_;
  RelayExecutor& executor_;
  Context own_;
  std::vector<MessageHeader> sent_, arrived_;  // As far as the host knows.
};

}  // namespace tokenyard::internode
