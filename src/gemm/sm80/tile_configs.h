// The tiles of the portable kernels. It needs no CUDA, since select_kernel() reads it too.
//
// A tile is 128 rows by 256 weight rows, and each of 8 warps takes 64 by 64. With a gate, a warp's weight
// rows are 32 of the gate and the same 32 of the up projection.
#pragma once

namespace tokenyard::sm80 {

inline constexpr int kTileRows = 128;
inline constexpr int kTileWeights = 256;
inline constexpr int kTileK = 64;
inline constexpr int kWarpSide = 64;
inline constexpr int kThreads = 256;
inline constexpr int kRowsBytes = kTileRows * kTileK * 2;
inline constexpr int kStageBytes = kRowsBytes + kTileWeights * kTileK * 2;
inline constexpr int kMaxStages = 4;  // An A100 has room for 3, and an L40S for 2.

// A weight gradient's tile is square, and each of 8 warps takes 64 down and 32 across.
inline constexpr int kWgradSide = 128;
inline constexpr int kWgradStages = 3;

}  // namespace tokenyard::sm80
