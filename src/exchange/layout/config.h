// What follows from an ExchangeConfig: the sizes that the ranks share, the layout of a window, and the link.
#pragma once

#include "exchange/layout/window_layout.h"
#include "tokenyard/exchange.h"

namespace tokenyard {

// Throws ValueError if a size or an option is out of range.
Shape checked_shape(const ExchangeConfig& config, int ranks);

// The link between GPUs on different hosts: the config's, or else TOKENYARD_LINK's, or else NCCL.
GpuLink link_of(const ExchangeConfig& config);

// A layout whose rows have room for every type and format that `device` supports.
WindowLayout layout_for(const Shape& shape, Device device);

}  // namespace tokenyard
