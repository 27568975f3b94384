// The loader warps. One fills the stages by TMA, and another adds their scales, which may lie in ways that
// TMA cannot read. If two warps permute_rows the rows, none is left for the scales, and the first adds them
// itself.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <type_traits>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/tma/scheduler.cuh"

namespace tokenyard::sm90 {

inline constexpr auto kEvictNormal = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
inline constexpr auto kEvictFirst = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
inline constexpr std::uint16_t kBothBlocks = 0b11;

__device__ inline std::uint64_t weight_policy(const GemmArgs& args, const Tile& tile) {
  return tile.whole_group && args.evict_weights_first ? kEvictFirst : kEvictNormal;
}

// Which part of a stage's rows this block loads. A cluster that shares them loads half each, into both its
// blocks: half the rows, or one of two lines, which takes fewer boxes.
template <int kLines>
class RowShare {
 public:
  __device__ RowShare(const GemmArgs& args, const Tile& tile)
      : shared_(args.tiling.cluster > 1 && !tile.shares_weights), block_(block_in_cluster(args)) {
    count_ = halved() ? round_up(tile.rows, kRowUnit) / 2 : round_up(tile.rows, 8);
    first_ = halved() ? block_ * count_ : 0;
  }

  // That arrive in this block.
  __device__ int bytes() const { return (halved() ? 2 : kLines) * count_ * kLineBytes; }

  __device__ bool has(int line) const { return kLines == 1 || !shared_ || line == block_; }

  __device__ void load(const GemmArgs& args, const Tile& tile, int k, std::byte* lines,
                       std::uint64_t* barrier) const {
#pragma unroll 1
    for (int left = count_; left != 0; left &= left - 1) {
      const CUtensorMap* map = &args.rows[__ffs(left) - 4];
      const int row = first_ + count_ - left;
      if (shared_) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, barrier, kBothBlocks, kEvictNormal,
                                               lines + row * kLineBytes, k, tile.first_row + row);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(map, barrier, kEvictNormal, lines + row * kLineBytes, k,
                                     tile.first_row + row);
      }
    }
  }

 private:
  __device__ bool halved() const { return shared_ && kLines == 1; }

  bool shared_;
  int block_;
  int first_;
  int count_;
};

struct NoScales {};

// A whole warp calls it, before it arrives at the stage.
template <class Scales>
__device__ void add_scales(const GemmArgs& args, const Pipeline& pipeline, Scales& scales, int step) {
  if (scales.load(args, pipeline, step)) {
    // The stage is not full until this lane's copies have landed.
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(gpu::shared_address(pipeline.barrier()))
                 : "memory");
  }
  __syncwarp();
}

// Fills the empty ring with a first tile's weights, and returns for how many steps.
template <class Gemm, class Scales>
__device__ int load_weights_early(const GemmArgs& args, const Tile& tile, Scales& scales) {
  const int steps = min(args.stages, args.k_steps);
  Pipeline pipeline(args);
  if constexpr (Gemm::kTile.permuted) scales.begin(args, tile);
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    if constexpr (Gemm::kTile.permuted) add_scales(args, pipeline, scales, step);
    if (cute::elect_one_sync()) {
      pipeline.full().expect_transaction(Gemm::kTile.weight_bytes());
      Gemm::load_weights(args, tile, step, &gpu::in_shared<std::byte>(pipeline.operands()),
                         pipeline.barrier());
    }
    __syncwarp();
  }
  return steps;
}

template <class Gemm>
__device__ void load_operands(const GemmArgs& args) {
  constexpr TileConfig kTile = Gemm::kTile;
  Pipeline pipeline(args);
  TileReceiver feed(args);
  std::conditional_t<kTile.permuted, typename Gemm::Scales, NoScales> scales;
  Tile tile{};
  bool more = feed.take(tile);
  // The second of two linked products waits for the first only for its rows.
  int early = more && args.pdl_role == PdlRole::kSecondary ? load_weights_early<Gemm>(args, tile, scales) : 0;
  gpu::await_previous_kernel();
  for (; more; more = feed.take(tile), early = 0) {
    const RowShare<kTile.row_lines> rows(args, tile);
    if constexpr (kTile.permuted) scales.begin(args, tile);
    for (int step = 0; step < args.k_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      if constexpr (kTile.permuted) {
        if (step >= early) add_scales(args, pipeline, scales, step);
      }
      if (cute::elect_one_sync()) {
        if (step == 0) pipeline.tile() = tile;
        pipeline.full().arrive_and_expect_tx((step < early ? 0 : kTile.weight_bytes()) + rows.bytes());
        std::byte* to = &gpu::in_shared<std::byte>(pipeline.operands());
        if (step >= early) Gemm::load_weights(args, tile, step, to, pipeline.barrier());
#pragma unroll
        for (int line = 0; line < kTile.row_lines; ++line) {
          if (!rows.has(line)) continue;
          rows.load(args, tile, step * kTile.depth + line * (kTile.depth / kTile.row_lines),
                    to + kTile.weight_bytes() + line * args.tiling.max_rows * kLineBytes, pipeline.barrier());
        }
      }
      feed.at_step(step);
      __syncwarp();
    }
  }

  // Post the end, for both loaders. In a cluster, stay until every stage is released: the other block's warps
  // arrive on barriers in here.
  for (int stage = 0; stage < (args.tiling.cluster > 1 ? args.stages : 1); ++stage, pipeline.advance()) {
    pipeline.await_empty();
    if (stage == 0 && cute::elect_one_sync()) {
      pipeline.tile() = {};
      for (int loader = 0; loader < kTile.producers(); ++loader) pipeline.full().arrive_and_expect_tx(0);
    }
    __syncwarp();
  }
  if constexpr (kTile.permuted) {
    gpu::commit_copies();
    gpu::await_copies<0>();
  }
}

template <class Gemm>
__device__ void load_scales(const GemmArgs& args) {
  Pipeline pipeline(args);
  TileReceiver feed(args);
  if (args.pdl_role != PdlRole::kSecondary || args.row_scales) gpu::await_previous_kernel();
  typename Gemm::Scales scales;
  for (Tile tile{}; feed.take(tile);) {
    scales.begin(args, tile);
    for (int step = 0; step < args.k_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      add_scales(args, pipeline, scales, step);
      if (gpu::lane_index() == 0) pipeline.full().arrive_and_expect_tx(0);
      feed.at_step(step);
    }
  }
  gpu::commit_copies();
  gpu::await_copies<0>();
}

// Stands between the loader and the consumers, and passes the end on too. Two warps take half the rows each,
// because one could not keep up.
template <class Gemm>
__device__ void run_permuter(const GemmArgs& args, int half) {
  Pipeline pipeline(args);
  int rows = 0;
  for (int step = 0;; step = step + 1 == args.k_steps ? 0 : step + 1, pipeline.advance()) {
    pipeline.await_full();
    if (step == 0) rows = uniform(pipeline.tile()).rows;
    const int split = round_up(rows, 16) / 2;
    Gemm::permute_rows(args, pipeline, half * split, half == 0 ? split : rows - split);
    cute::tma_store_fence();  // The tensor cores read as TMA does.
    __syncwarp();
    if (gpu::lane_index() == 0) storage().permuted[pipeline.stage()].arrive_and_expect_tx(0);
    if (rows == 0) break;
  }
}

}  // namespace tokenyard::sm90
