// The MainLoop for block-scaled FP8. The tensor cores sum 128 of k, which is one block of scales, and each
// thread then scales that into its own float32 accumulators.
#pragma once

#include "gemm/sm90/kernel.cuh"
// After kernel.cuh, which configures CuTe.
#include "gemm/sm90/fp8_tile.cuh"

namespace tokenyard::sm90 {

inline constexpr int kHalfBytes = kHalfWeights * kLineBytes;

struct StageScales {
  float rows[kFp8.max_rows];
  float weights[4];  // For each half, before its split and after.
};
static_assert(sizeof(StageScales) == kFp8ScaleBytes);

template <bool kGated>
class Fp8ScaleLoader {
 public:
  __device__ void begin(const GemmArgs& args, const Tile& tile) {
    rows_ = args.row_scales.row(tile.first_row + gpu::lane_index()).data + tile.group * args.list.scale_skip;
    left_ = tile.rows - gpu::lane_index();
    const int half = gpu::lane_index() / 2 % 2;
    const int column = Fp8Tile<kGated>::first_column(tile, half) + gpu::lane_index() % 2 * args.splits[half];
    weights_ = args.views[half].row(tile.group, min(column, args.epilogue.n - 1)).scales;
  }

  __device__ bool load(const GemmArgs& args, const Pipeline& pipeline, int step) const {
    const std::uint32_t to = pipeline.scales(pipeline.stage()) + gpu::lane_index() * 4;
    const std::byte* from = rows_ + step * args.row_scales.column_step;
#pragma unroll
    for (int row = 0; row < kFp8.max_rows; row += gpu::kWarp) {
      if (row < left_) gpu::copy_async<4>(to + row * 4, from + row * args.row_scales.row_step);
    }
    if (gpu::lane_index() < 4)
      gpu::copy_async<4>(to + offsetof(StageScales, weights), weights_.from(step).data);
    return left_ > 0 || gpu::lane_index() < 4;
  }

 private:
  const std::byte* rows_ = nullptr;
  int left_ = 0;
  Row weights_;
};

template <bool kGated>
class LoopFp8 {
 public:
  static constexpr TileConfig kTile = kFp8;
  static constexpr int kWeightMaps = 2;
  static constexpr int kConsumerRegisters = 232;
  static constexpr bool kCanBePrimary = kGated;
  using Scales = Fp8ScaleLoader<kGated>;
  using Acc = HalfAcc[2];

  __device__ static Tile tile(const Tiling& tiling, const TilePlace& place, int block) {
    return tiling.full_tile(place, block);
  }

  // A cluster that shares its weights loads one half each, into both its blocks.
  __device__ static void load_weights(const GemmArgs& args, const Tile& tile, int step, std::byte* to,
                                      std::uint64_t* barrier) {
    if (tile.shares_weights) {
      const int half = tma::block_in_cluster(args);
      return cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&args.weights[half], barrier, tma::kBothBlocks,
                                                    tma::kEvictNormal, to + half * kHalfBytes, step * kTile.k,
                                                    Fp8Tile<kGated>::first_column(tile, half), tile.group);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::SM90_TMA_LOAD_3D::copy(&args.weights[half], barrier, tma::weight_policy(args, tile),
                                   to + half * kHalfBytes, step * kTile.k,
                                   Fp8Tile<kGated>::first_column(tile, half), tile.group);
    }
  }

  __device__ LoopFp8(const GemmArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  __device__ __forceinline__ void multiply(Pipeline& pipeline, const Tile& tile, Acc& acc) {
    clear(acc);
    own_row_ = gpu::held(Fp8Tile<kGated>::warp_row(args_, tile) + gpu::lane_index() / 4);
    if (Fp8Tile<kGated>::takes_one_half(args_, tile)) {
      multiply_stages<1, false>(pipeline, 0, consumer_, acc);
    } else if (tile.rows <= consumer_ * kWgmmaM) {
      pipeline.skip(args_.k_steps);
    } else if (!args_.split) {
      multiply_stages<2, false>(pipeline, consumer_ * kWgmmaM, 0, acc);
    } else {
      multiply_stages<2, true>(pipeline, consumer_ * kWgmmaM, 0, acc);
    }
  }

 private:
  using Mma = Wgmma<cutlass::float_e4m3_t, kHalfWeights>;

  // Those of a stage that this thread needs. Its first half's weight scales come first.
  struct OwnScales {
    float rows[2];
    float weights[4];

    __device__ float2 times(int weight) const {
      return {rows[0] * weights[weight], rows[1] * weights[weight]};
    }
  };

  __device__ OwnScales read_scales(const Pipeline& pipeline, int first_half) const {
    const auto& scales = gpu::in_shared<StageScales>(pipeline.scales(pipeline.stage()));
    const float* weights = scales.weights + 2 * first_half;
    return {{scales.rows[own_row_], scales.rows[own_row_ + 8]},
            {weights[0], weights[1], scales.weights[2], scales.weights[3]}};
  }

  // Registers are in two banks, even and odd. A vector load fixes each accumulator's register, and this order
  // puts it in the other bank from the block's element that is added to it. Left to ptxas, bank conflicts
  // cost up to a tenth in speed.
  __device__ __forceinline__ static void clear(Acc& acc) {
#pragma unroll
    for (int i = 0; i < kHalfWeights; i += 4) {
      float* four = &acc[i / (kHalfWeights / 2)][i % (kHalfWeights / 2)];
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(four[1]), "=f"(four[0]), "=f"(four[3]), "=f"(four[2])
                   : "r"(gpu::shared_address(&storage().zeros)));
    }
  }

  // A warpgroup has only the other's turn on the tensor cores in which to scale its block and start the next.
  // So all else happens while its own wgmmas run.
  template <int kHalves, bool kSplit>
  __device__ __forceinline__ void multiply_stages(Pipeline& pipeline, int first_row, int first_half,
                                                  Acc& acc) {
    HalfAcc block = {};
    OwnScales scales = read_scales(pipeline, first_half);
    int left = args_.k_steps;
    std::uint64_t weights = 0;
    std::uint64_t rows = 0;
    const auto describe = [&] {
      weights = descriptor(pipeline.operands() + first_half * kHalfBytes);
      rows = descriptor(pipeline.operands() + kFp8.weight_bytes() + first_row * kLineBytes);
    };
    describe();
#pragma unroll 1
    do {
      const int stage = pipeline.stage();
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        Mma::pin(block);
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k)
          Mma::from_shared(block, rows + k * kDescriptorStep,
                           weights + half * kHalfBytes / 16 + k * kDescriptorStep, k == 0);
        cute::warpgroup_commit_batch();
        const float2 before = scales.times(2 * half);
        const float2 after = scales.times(2 * half + 1);
        if (half == kHalves - 1) {
          pipeline.advance();
          if (--left > 0) {
            pipeline.await_full();
            scales = read_scales(pipeline, first_half);
            describe();
          }
        }
        cute::warpgroup_wait<0>();
        Mma::pin(block);
        if (half == kHalves - 1) pipeline.release(stage);
        // One row after the other, so that an FFMA can reuse the factor of the one before.
#pragma unroll
        for (int i = 0; i < kHalfWeights / 2; ++i) {
          const int h = i / (kHalfWeights / 4);
          const int j = i / 2 % (kHalfWeights / 8);
          const int own = 4 * j + 2 * h + i % 2;
          const float2 pair = kSplit && 8 * j >= args_.splits[half] ? after : before;
          acc[half][own] = fmaf(h == 0 ? pair.x : pair.y, block[own], acc[half][own]);
          cute::warpgroup_fence_operand(acc[half][own]);
        }
      }
    } while (left > 0);
  }

  const GemmArgs& args_;
  int consumer_;
  std::uint32_t own_row_ = 0;
};

}  // namespace tokenyard::sm90
