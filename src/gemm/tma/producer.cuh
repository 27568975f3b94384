// The loader warps. One fills the stages by TMA, and another adds their scales, which may lie in ways that
// TMA cannot read. If two warps rearrange the rows, none is left for the scales, and the first adds them
// itself.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <type_traits>

#include "gemm/common/cuda/async_copy.cuh"
#include "gemm/tma/scheduler.cuh"

namespace tokenyard::sm90 {

inline constexpr auto kKeep = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
inline constexpr auto kBrief = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
inline constexpr std::uint16_t kBothBlocks = 0b11;

__device__ inline std::uint64_t weight_policy(const GemmArgs& args, const Tile& tile) {
  return tile.sole && args.brief_weights ? kBrief : kKeep;
}

// Which part of a stage's rows this block loads. A cluster that shares them loads half each, into both its
// blocks: half the rows, or one of two lines, which takes fewer boxes.
template <int kLines>
class RowShare {
 public:
  __device__ RowShare(const GemmArgs& args, const Tile& tile)
      : shared_(args.tiling.cluster > 1 && !tile.shares_weights), member_(cluster_member(args)) {
    count_ = halved() ? round_up(tile.rows, kRowUnit) / 2 : round_up(tile.rows, 8);
    first_ = halved() ? member_ * count_ : 0;
  }

  // That arrive in this block.
  __device__ int bytes() const { return (halved() ? 2 : kLines) * count_ * kLineBytes; }

  __device__ bool has(int line) const { return kLines == 1 || !shared_ || line == member_; }

  __device__ void load(const GemmArgs& args, const Tile& tile, int k, std::byte* lines,
                       std::uint64_t* barrier) const {
#pragma unroll 1
    for (int left = count_; left != 0; left &= left - 1) {
      const CUtensorMap* map = &args.rows[__ffs(left) - 4];
      const int row = first_ + count_ - left;
      if (shared_) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, barrier, kBothBlocks, kKeep, lines + row * kLineBytes, k,
                                               tile.first_row + row);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(map, barrier, kKeep, lines + row * kLineBytes, k, tile.first_row + row);
      }
    }
  }

 private:
  __device__ bool halved() const { return shared_ && kLines == 1; }

  bool shared_;
  int member_;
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
template <class Product, class Scales>
__device__ int load_weights_early(const GemmArgs& args, const Tile& tile, Scales& scales) {
  const int steps = min(args.stages, args.depth_steps);
  Pipeline pipeline(args);
  if constexpr (Product::kShape.rearranged) scales.begin(args, tile);
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    if constexpr (Product::kShape.rearranged) add_scales(args, pipeline, scales, step);
    if (cute::elect_one_sync()) {
      pipeline.full().expect_transaction(Product::kShape.weight_bytes());
      Product::load_weights(args, tile, step, &gpu::in_shared<std::byte>(pipeline.operands()),
                            pipeline.barrier());
    }
    __syncwarp();
  }
  return steps;
}

template <class Product>
__device__ void load_operands(const GemmArgs& args) {
  constexpr Blocking kShape = Product::kShape;
  Pipeline pipeline(args);
  TileFeed feed(args);
  std::conditional_t<kShape.rearranged, typename Product::Scales, NoScales> scales;
  Tile tile{};
  bool more = feed.take(tile);
  // The second of two linked products waits for the first only for its rows.
  int early = more && args.link == Link::kSecond ? load_weights_early<Product>(args, tile, scales) : 0;
  gpu::await_previous_kernel();
  for (; more; more = feed.take(tile), early = 0) {
    const RowShare<kShape.row_lines> rows(args, tile);
    if constexpr (kShape.rearranged) scales.begin(args, tile);
    for (int step = 0; step < args.depth_steps; ++step, pipeline.advance()) {
      pipeline.await_empty();
      if constexpr (kShape.rearranged) {
        if (step >= early) add_scales(args, pipeline, scales, step);
      }
      if (cute::elect_one_sync()) {
        if (step == 0) pipeline.tile() = tile;
        pipeline.full().arrive_and_expect_tx((step < early ? 0 : kShape.weight_bytes()) + rows.bytes());
        std::byte* to = &gpu::in_shared<std::byte>(pipeline.operands());
        if (step >= early) Product::load_weights(args, tile, step, to, pipeline.barrier());
#pragma unroll
        for (int line = 0; line < kShape.row_lines; ++line) {
          if (!rows.has(line)) continue;
          rows.load(args, tile, step * kShape.depth + line * (kShape.depth / kShape.row_lines),
                    to + kShape.weight_bytes() + line * args.tiling.max_rows * kLineBytes,
                    pipeline.barrier());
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
      for (int loader = 0; loader < kShape.loaders(); ++loader) pipeline.full().arrive_and_expect_tx(0);
    }
    __syncwarp();
  }
  if constexpr (kShape.rearranged) {
    gpu::commit_copies();
    gpu::await_copies<0>();
  }
}

template <class Product>
__device__ void load_scales(const GemmArgs& args) {
  Pipeline pipeline(args);
  TileFeed feed(args);
  if (args.link != Link::kSecond || args.row_scales) gpu::await_previous_kernel();
  typename Product::Scales scales;
  for (Tile tile{}; feed.take(tile);) {
    scales.begin(args, tile);
    for (int step = 0; step < args.depth_steps; ++step, pipeline.advance()) {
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
template <class Product>
__device__ void rearrange_rows(const GemmArgs& args, int half) {
  Pipeline pipeline(args);
  int rows = 0;
  for (int step = 0;; step = step + 1 == args.depth_steps ? 0 : step + 1, pipeline.advance()) {
    pipeline.await_full();
    if (step == 0) rows = uniform(pipeline.tile()).rows;
    const int middle = round_up(rows, 16) / 2;
    Product::rearrange(args, pipeline, half * middle, half == 0 ? middle : rows - middle);
    cute::tma_store_fence();  // The tensor cores read as TMA does.
    __syncwarp();
    if (gpu::lane_index() == 0) storage().rearranged[pipeline.stage()].arrive_and_expect_tx(0);
    if (rows == 0) break;
  }
}

}  // namespace tokenyard::sm90
