// The block-scaled FP8 product. The tensor cores sum 128 of k, which is one block of scales, and each thread
// then scales that into its own float32 sums.
#include "gemm/sm90/kernel.cuh"
// After kernel.cuh, which configures CuTe.
#include "gemm/sm90/epilogue/fp8.cuh"

namespace tokenyard::sm90 {
namespace {

constexpr int kHalfBytes = kHalfWeights * kLineBytes;

struct StageScales {
  float rows[kFp8.max_rows];
  float weights[4];  // For each half, before its split and after.
};
static_assert(sizeof(StageScales) == kFp8ScaleBytes);

template <class Epilogue>
class ScaleLoader {
 public:
  __device__ void begin(const GemmArgs& args, const Tile& tile) {
    rows_ = args.row_scales.row(tile.first_row + gpu::lane_index()).data + tile.group * args.list.scale_skip;
    left_ = tile.rows - gpu::lane_index();
    const int half = gpu::lane_index() / 2 % 2;
    const int column = Epilogue::first_column(tile, half) + gpu::lane_index() % 2 * args.splits[half];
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

template <class Epilogue>
class Fp8Consumer {
 public:
  __device__ Fp8Consumer(const GemmArgs& args, int index) : args_(args), index_(index), epilogue_(args) {}

  __device__ __forceinline__ void multiply(Pipeline& pipeline, const Tile& tile) {
    clear_acc();
    own_row_ = gpu::held(Epilogue::warp_row(args_, tile) + gpu::lane_index() / 4);
    if (Epilogue::takes_one_half(args_, tile)) {
      multiply_stages<1, false>(pipeline, 0, index_);
    } else if (tile.rows <= index_ * kWgmmaM) {
      skip_stages(pipeline);
    } else if (!args_.split) {
      multiply_stages<2, false>(pipeline, index_ * kWgmmaM, 0);
    } else {
      multiply_stages<2, true>(pipeline, index_ * kWgmmaM, 0);
    }
  }

  __device__ __forceinline__ void store(const Tile& tile) { epilogue_.store(acc_, tile, index_); }

 private:
  using Mma = Wgmma<cutlass::float_e4m3_t, kHalfWeights>;

  // Those of a stage that this thread needs. Its first half's weight scales come first.
  struct Scales {
    float rows[2];
    float weights[4];

    __device__ float2 times(int weight) const {
      return {rows[0] * weights[weight], rows[1] * weights[weight]};
    }
  };

  __device__ Scales read_scales(const Pipeline& pipeline, int first_half) const {
    const auto& scales = gpu::in_shared<StageScales>(pipeline.scales(pipeline.stage()));
    const float* weights = scales.weights + 2 * first_half;
    return {{scales.rows[own_row_], scales.rows[own_row_ + 8]},
            {weights[0], weights[1], scales.weights[2], scales.weights[3]}};
  }

  // Registers are in two banks, even and odd. A vector load fixes each sum's register, and this order puts it
  // in the other bank from the block's element that is added to it. Left to ptxas, that costs up to a tenth
  // in speed.
  __device__ __forceinline__ void clear_acc() {
#pragma unroll
    for (int i = 0; i < kHalfWeights; i += 4) {
      float* four = &acc_[i / (kHalfWeights / 2)][i % (kHalfWeights / 2)];
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(four[1]), "=f"(four[0]), "=f"(four[3]), "=f"(four[2])
                   : "r"(gpu::shared_address(&storage().zeros)));
    }
  }

  __device__ void skip_stages(Pipeline& pipeline) const {
    for (int step = 0; step < args_.k_steps; ++step, pipeline.advance()) {
      pipeline.await_full();
      pipeline.release(pipeline.stage());
    }
  }

  // A warpgroup has only the other's turn on the tensor cores in which to scale its block and start the next.
  // So all else happens while its own products run.
  template <int kHalves, bool kSplit>
  __device__ __forceinline__ void multiply_stages(Pipeline& pipeline, int first_row, int first_half) {
    HalfAcc block = {};
    Scales scales = read_scales(pipeline, first_half);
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
          acc_[half][own] = fmaf(h == 0 ? pair.x : pair.y, block[own], acc_[half][own]);
          cute::warpgroup_fence_operand(acc_[half][own]);
        }
      }
    } while (left > 0);
  }

  const GemmArgs& args_;
  int index_;
  Epilogue epilogue_;
  std::uint32_t own_row_ = 0;
  HalfAcc acc_[2] = {};
};

template <class Epilogue>
struct Fp8Gemm {
  static constexpr TileConfig kTile = kFp8;
  static constexpr int kWeightMaps = 2;
  static constexpr int kConsumerRegisters = 232;
  static constexpr bool kMayZeroPadding = std::is_same_v<Epilogue, Fp8Epilogue<false, false>>;
  using Scales = ScaleLoader<Epilogue>;
  using Consumer = Fp8Consumer<Epilogue>;

  __device__ static Tile tile(const Tiling& tiling, const TilePlace& place, int block) {
    return tiling.full_tile(place, block);
  }

  // A cluster that shares its weights loads one half each, into both its blocks.
  __device__ static void load_weights(const GemmArgs& args, const Tile& tile, int step, std::byte* to,
                                      std::uint64_t* barrier) {
    if (tile.shares_weights) {
      const int half = block_in_cluster(args);
      return cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&args.weights[half], barrier, kBothBlocks, kEvictNormal,
                                                    to + half * kHalfBytes, step * kTile.depth,
                                                    Epilogue::first_column(tile, half), tile.group);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::SM90_TMA_LOAD_3D::copy(&args.weights[half], barrier, weight_policy(args, tile),
                                   to + half * kHalfBytes, step * kTile.depth,
                                   Epilogue::first_column(tile, half), tile.group);
    }
  }
};

const gpu::Kernel kBare(grouped_gemm<Fp8Gemm<Fp8Epilogue<false, false>>>);
const gpu::Kernel kActivated(grouped_gemm<Fp8Gemm<Fp8Epilogue<true, false>>>);
const gpu::Kernel kGated(grouped_gemm<Fp8Gemm<Fp8Epilogue<true, true>>>);

}  // namespace

const gpu::Kernel<GemmArgs>& fp8_kernel(bool activated, bool gated) {
  if (gated) return kGated;
  return activated ? kActivated : kBare;
}

}  // namespace tokenyard::sm90
