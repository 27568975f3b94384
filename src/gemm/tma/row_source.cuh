// The RowSource for rows that lie in one matrix, in the order of their groups.
//
// The two blocks of a cluster that have the same rows load half of them each, and multicast it to both: half
// the rows, or one of each row's two lines, which takes fewer boxes.
#pragma once

#include "gemm/tma/cache_hints.cuh"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::tma {

// Args::rows has a tensor map for each of the kRowBoxes sizes of box.
template <PipelineArgs Args, int kK, int kRowLines>
class ContiguousRows {
 public:
  static constexpr int kTileK = kK;
  static constexpr int kLines = kRowLines;

  __device__ static void prefetch(const Args& args) {
    const int lane = gpu::lane_index();
    if (lane < kRowBoxes && 8 << lane <= args.tiling.max_rows)
      cute::prefetch_tma_descriptor(&args.rows[lane]);
  }

  __device__ ContiguousRows(const Args& args, const Tile& tile)
      : multicast_(args.tiling.cluster > 1 && !tile.shares_weights), block_(block_in_cluster(args)) {
    count_ = halves_rows() ? round_up(tile.rows, kRowUnit) / 2 : round_up(tile.rows, 8);
    first_ = halves_rows() ? block_ * count_ : 0;
  }

  __device__ int bytes() const { return (halves_rows() ? 2 : kLines) * count_ * kLineBytes; }

  __device__ __forceinline__ void load(const Args& args, const Tile& tile, int step, std::byte* to,
                                       std::uint64_t* barrier) const {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      if (!loads(line)) continue;
      load_line(args, tile, step * kTileK + line * (kTileK / kLines),
                to + line * args.tiling.max_rows * kLineBytes, barrier);
    }
  }

 private:
  __device__ bool halves_rows() const { return multicast_ && kLines == 1; }
  __device__ bool loads(int line) const { return kLines == 1 || !multicast_ || line == block_; }

  // One box for each set bit of the count.
  __device__ void load_line(const Args& args, const Tile& tile, int k, std::byte* lines,
                            std::uint64_t* barrier) const {
#pragma unroll 1
    for (int left = count_; left != 0; left &= left - 1) {
      const auto* map = &args.rows[__ffs(left) - 4];
      const int row = first_ + count_ - left;
      if (multicast_) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, barrier, kBothBlocks, kEvictNormal,
                                               lines + row * kLineBytes, k, tile.first_row + row);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(map, barrier, kEvictNormal, lines + row * kLineBytes, k,
                                     tile.first_row + row);
      }
    }
  }

  bool multicast_;
  int block_;
  int first_;  // These two are the rows that this block loads.
  int count_;
};

}  // namespace tokenyard::tma
