// What the host hands to the Hopper kernels.
//
// The weights are wgmma's 64-row operand, and the rows of a group are its N, which may be any multiple of 16
// up to 256. So a tile is 128 weight rows by just as many rows as it has, and groups need no padding.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/cuda/runtime.h"
#include "core/matrix.h"
#include "gemm/tiles.h"
#include "tokenyard/activation.h"

namespace tokenyard::sm90 {

enum class WeightLayout : std::uint8_t {
  kPlain,       // Contiguous along k.
  kTransposed,  // Contiguous along n.
  kGated,       // Two plain ones. TMA alternates 8 rows of each, so one thread holds a column's gate and up.
};

inline constexpr int kTileWeights = 128;
inline constexpr int kTileDepth = 64;
inline constexpr int kLineBytes = kTileDepth * 2;  // Of a row in a stage, and the span of the swizzle.
inline constexpr int kWeightBytes = kTileWeights * kLineBytes;
inline constexpr int kMostTileRows = 256;

inline constexpr int kConsumers = 2;  // Warpgroups. Each takes 64 of the weight rows.
inline constexpr int kWarpgroup = 128;
inline constexpr int kThreads = (1 + kConsumers) * kWarpgroup;

inline constexpr int kStagingBytes = 16 * 1024;  // For each consumer's results on their way out.
inline constexpr int kPipelineBytes = 192 * 1024;
inline constexpr int kMostStages = 8;
inline constexpr int kSharedBytes = kConsumers * kStagingBytes + kPipelineBytes + 1024;

// A box has a fixed size, so a tile's rows load as a sum of boxes of 8, 16, ... 256 rows.
inline constexpr int kRowBoxes = 6;

TY_HD constexpr int tile_columns(WeightLayout layout) {
  return layout == WeightLayout::kGated ? kTileWeights / 2 : kTileWeights;
}

struct GroupList {
  Matrix starts, counts;
  int groups;
  int capacity;
};

struct EpilogueArgs {
  Matrix out;
  int n = 0;
  bool out_by_tma = false;
  Matrix bias[2];  // For the first and second 8 rows of a gated tile. Otherwise only the first is used.
  Matrix row_weights;
  bool activated = false;
  bool up_first = false;  // A tensor map's strides are positive, so the weight at the lower address is first.
  Activation activation;
};

struct GemmArgs {
  CUtensorMap weights;
  CUtensorMap rows[kRowBoxes];
  CUtensorMap out;
  GroupList list;
  Tiling tiling;  // Its columns count clusters: a cluster's blocks share rows and take neighbouring weights.
  int cluster;
  int depth_steps;
  int stages;
  int stage_bytes;
  EpilogueArgs epilogue;
};

// Each pair is compiled in a file of its own.
template <DType kType, WeightLayout kLayout>
void launch(const gpu::Queue& queue, const gpu::Grid& grid, const GemmArgs& args);

// out = activation(gate + bias[0], up + bias[1]) over the groups' rows, for weights that kGated cannot take.
struct GateArgs {
  GroupList list;
  Matrix gate, up;
  EpilogueArgs epilogue;
};
void launch_gate(const gpu::Queue& queue, const GateArgs& args);

// A copy of `tensor` whose lines are contiguous and start on 16 bytes.
Tensor aligned_copy(const Tensor& tensor, const gpu::Queue& queue, const Context& context);

}  // namespace tokenyard::sm90
