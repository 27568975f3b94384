// A whole layer as select_kernel() sees it, and the sizes of the kernels that run one for a few tokens.
#pragma once

#include "tokenyard/layer.h"

namespace tokenyard {

inline constexpr int kFewTokens = 8;  // The N of one mma.sync.
inline constexpr int kFewSlots = 64;  // Two for each lane of a warp.

// Each warp has a tile and a ring of stages of its own.
inline constexpr int kWarpTileWeights = 16;
inline constexpr int kWarpTileK = 128;
inline constexpr int kWarpStages = 3;

// A call of moe that has passed check_moe.
struct LayerProblem {
  const Tensor& x;
  const Tensor& topk_ids;
  const Tensor& topk_weights;
  const Experts& experts;
  Format format = Format::kPlain;
  bool has_exchange = false;
  bool has_capacity = false;
  bool saves_for_backward = false;
};

}  // namespace tokenyard
