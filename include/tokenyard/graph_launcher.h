// For a program that launches its CUDA graphs in one place.
//
// A graph that captures an exchange's calls keeps the exchange alive, and takes its turn among the other
// calls. By default CUDA does both, through a user object and event nodes, which add microseconds to each
// launch. A graph that has a launcher gets neither, because the launcher does the same from the host.
#pragma once

#include <functional>
#include <memory>

#include "tokenyard/context.h"

namespace tokenyard {

class GraphLauncher {
 public:
  // For the capture that the context's stream has just begun. Keep it for as long as the graph may be
  // launched.
  GraphLauncher(Device device, const Context& context);

  // Whether the graph has captured no exchange's call.
  bool empty() const;

  // `launch` launches the graph on the context's stream.
  void run(const std::function<void()>& launch, const Context& context) const;

 private:
  std::shared_ptr<class Launches> launches_;
};

}  // namespace tokenyard
