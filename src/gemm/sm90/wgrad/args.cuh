// What the weight gradient's main loops and its stores share.
#pragma once

#include "gemm/sm90/wgmma.cuh"
// After wgmma.cuh, which configures CuTe.
#include "gemm/sm90/wgrad/slot_sums.cuh"
#include "gemm/tma/cache_hints.cuh"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::sm90::wgrad {

using tma::block_in_cluster;
using tma::kBothBlocks;
using tma::kEvictNormal;
using tma::Pipeline;

// A warp's results leave through shared memory, where it has buffers of 16 lines.
inline constexpr int kStagingLines = 16;
inline constexpr int kStagingBytes = kStagingLines * kLineBytes;

constexpr int staging_bytes(int buffers) {
  return kConsumers * kWarpgroup / gpu::kWarp * buffers * kStagingBytes;
}

// Each main loop's Args adds its operands, a warp's kStagingBuffers, and the stages that a Pipeline takes.
struct WgradArgs {
  static constexpr int kSharedBytes = sm90::kSharedBytes;
  Tiling tiling;
  GroupList list;
  int tiles;  // Of a group, in clusters.
  bool float_out;
  bool accumulate;
  bool transposed;  // A tile's lines are columns of `out`.
  SlotSumsArgs sums;
  CUtensorMap out;
};

using Acc = float[kTileColumns / 2];

struct WgradTile {
  int group;
  int line;
  int column;
  RowSpan rows;
  int first_block;  // How many blocks of kColumnBlock rows the groups before it have.
};

}  // namespace tokenyard::sm90::wgrad
