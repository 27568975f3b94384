// The sizes of the two kernels that run a whole layer for a few tokens.
#pragma once

namespace tokenyard {

inline constexpr int kFewTokens = 8;  // The N of one mma.sync.
inline constexpr int kFewSlots = 64;  // Two for each lane of a warp.

// Each warp has a tile and a ring of stages of its own.
inline constexpr int kWarpTileWeights = 16;
inline constexpr int kWarpTileK = 128;
inline constexpr int kWarpStages = 3;

}  // namespace tokenyard
