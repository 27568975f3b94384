// The first warpgroup of a kernel for many gathered rows. Warp 0 loads the weights and warp 2 schedules, as
// in sm90/kernel.cuh. Warps 1 and 3 gather.
#pragma once

#include "gemm/sm90/gathering/loop.cuh"

namespace tokenyard::sm90 {

// The RowSource of rows that other warps load.
struct RowsOfOtherWarps {
  static constexpr int kTileK = kGathering.k;
  static constexpr int kLines = kGathering.row_lines;

  __device__ static void prefetch(const GemmArgs& /*args*/) {}
  __device__ RowsOfOtherWarps(const GemmArgs& /*args*/, const Tile& /*tile*/) {}
  __device__ static int bytes() { return 0; }
  __device__ static void load(const GemmArgs& /*args*/, const Tile& /*tile*/, int /*step*/, std::byte* /*to*/,
                              std::uint64_t* /*barrier*/) {}
};

// If `rows_left` is positive, copies the 16 bytes that lie `start` such units past `first`, or else clears
// them. A branch around it would cost three more instructions of the shared memory's pipeline.
__device__ __forceinline__ void copy_line_part(std::uint32_t to, const std::byte* first, unsigned start,
                                               bool copy, int rows_left) {
  asm volatile(
      "{ .reg .pred clear, wanted; .reg .u64 from; setp.eq.u32 clear, %3, 0; setp.gt.s32 wanted, %4, 0;"
      "mad.wide.u32 from, %2, 16, %1; @wanted cp.async.cg.shared.global.L2::256B [%0], [from], 16, clear; "
      "}" ::"r"(to),
      "l"(first), "r"(start), "r"(copy ? 1U : 0U), "r"(rows_left)
      : "memory");
}

// A quarter warp copies a line, and the two warps take 8 rows at a time. Each lane holds where all its rows
// start, so that a copy needs no shuffle.
__device__ inline void gather_rows(const GemmArgs& args, int warp) {
  constexpr TileConfig kTile = kGathering;
  constexpr int kCopies = kTile.max_rows / 8;
  const GatherArgs& source = args.gather;
  const int own_row = warp * 4 + gpu::lane_index() / 8;
  const int chunk = gpu::lane_index() % 8;
  Pipeline pipeline(args);
  tma::TileReceiver<GemmArgs> tiles(args);
  gpu::await_previous_kernel();
  for (Tile tile{}; tiles.take(tile);) {
    unsigned starts[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      starts[i] = source.indices[tile.first_row + min(8 * i + own_row, tile.rows - 1)] * source.row_step;
#pragma unroll 1
    for (int step = 0; step < args.k_steps; ++step, pipeline.advance()) {
      const int offset = step * kLineBytes + chunk * 16;
      const bool inside = offset < source.row_bytes;
      const std::byte* from = source.first + (inside ? offset : 0);
      const std::uint32_t to = pipeline.operands() + kTile.weight_bytes() + gpu::swizzled(own_row, chunk);
      pipeline.await_empty();
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        copy_line_part(to + i * 8 * kLineBytes, from, starts[i], inside, tile.rows - 8 * i);
      pipeline.arrive_after_copies(true);
      tiles.at_step(step);
    }
  }
  gpu::commit_copies();
  gpu::await_copies<0>();
}

// Every thread of the block makes one, which sets up the barriers.
template <class Loop>
class Producers {
 public:
  __device__ __forceinline__ Producers(const GemmArgs& args, int warp)
      : args_(args), warp_(warp), scheduler_(args) {
    if (warp == 0) tma::init_barriers(args, Loop::kTile.producers(), Loop::kTile.consumers);
    if (schedules()) scheduler_.find_first();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
    __syncthreads();
  }

  __device__ __forceinline__ void run() {
    if (schedules()) scheduler_.run();
    if (warp_ == 0) tma::run_producer<GemmArgs, RowsOfOtherWarps, Loop>(args_);
    if (warp_ % 2 == 1) gather_rows(args_, warp_ / 2);
  }

 private:
  __device__ bool schedules() const { return warp_ == 2 && tma::block_in_cluster(args_) == 0; }

  const GemmArgs& args_;
  int warp_;
  tma::Scheduler<GemmArgs, Loop> scheduler_;
};

}  // namespace tokenyard::sm90
