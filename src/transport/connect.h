// Gives every rank a window, and maps all of them on every rank.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "transport/bootstrap.h"
#include "transport/window.h"

namespace tokenyard {

struct Windows {
  std::vector<std::shared_ptr<Window>> by_rank;
  std::vector<int> neighbours;  // The ranks of this process on this device, this rank included.
  int processes_on_device = 1;  // That have a rank on this GPU, this one included.
};

// Collective. `prepare` runs once all windows are mapped here, and no rank returns before it has run on all.
Windows connect(Bootstrap& bootstrap, Device device, std::int64_t bytes,
                const std::function<void(const Windows&)>& prepare);

}  // namespace tokenyard
