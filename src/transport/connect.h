// Gives every rank a window, and maps into each rank the windows of the other ranks of its host.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "transport/bootstrap.h"
#include "transport/hosts.h"
#include "transport/topology.h"
#include "transport/window.h"

namespace tokenyard {

struct Windows {
  std::vector<std::shared_ptr<Window>> by_rank;  // Null for the ranks of other hosts.
  std::vector<int> neighbours;  // The ranks of this process on this device, this rank included.
  int processes_on_device = 1;  // That have a rank on this GPU, this one included.
  WindowMemory memory = WindowMemory::kDevice;  // Where this host's windows are.
};

// Collective. bytes(rank) is the size of a rank's window. `prepare` runs once all windows are mapped here,
// and no rank returns before it has run on all.
//
// If a link fails anywhere, every rank gets nothing. `hosts` has then fallen back, and the ranks try again.
std::optional<Windows> connect(Bootstrap& bootstrap, Device device, Hosts& hosts,
                               const std::function<std::int64_t(int)>& bytes,
                               const std::function<void(const Windows&)>& prepare);

}  // namespace tokenyard
