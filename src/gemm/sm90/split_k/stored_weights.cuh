// Weights as checkpoints store them. TMA loads them, and wgmma reads them from shared memory.
#pragma once

#include "gemm/sm90/split_k/mainloop.cuh"

namespace tokenyard::sm90::split_k {

template <DType kType>
class StoredWeights {
 public:
  static constexpr DType kIn = kType;
  static constexpr float kResultScale = 1.0F;

  __device__ static void prefetch(const Args& args) {
    if (gpu::lane_index() < args.halves) cute::prefetch_tma_descriptor(&args.maps[gpu::lane_index()]);
  }

  // Returns how many bytes it loads.
  __device__ static int load(const Args& args, const Half& half, int step, std::uint32_t to,
                             std::uint64_t* barrier) {
#pragma unroll
    for (int line = 0; line < kStageLines; ++line) {
      cute::SM90_TMA_LOAD_3D::copy(&args.maps[half.index], barrier, weight_policy(args),
                                   &gpu::in_shared<std::byte>(to + line * kBoxBytes),
                                   (step * kStageLines + line) * kLineWidth, half.tile * kPanelRows,
                                   half.expert);
    }
    return kStageLines * kBoxBytes;
  }

 protected:
  static constexpr int kBoxBytes = kPanelRows * kLineBytes;
  static constexpr int kLineWidth = kLineBytes / sizeof(Element<kType>);

  // Of the 32 bytes that the k-th wgmma of a line takes.
  __device__ static std::uint64_t weights_descriptor(std::uint32_t stage, int line, int k) {
    return descriptor(stage) + (line * kBoxBytes / 16 + k * kDescriptorStep);
  }
};

template <DType kType>
class PlainWeights : public StoredWeights<kType> {
 public:
  static constexpr int kRows = kWideRows;
  using Rows = BatchRows<kRows, kType>;

  __device__ explicit PlainWeights(const Args& args) : args_(args) {}

  __device__ static void expect(const Args& /*args*/, int /*expert*/, int /*first*/, int /*end*/) {}
  __device__ static void prefetch_scales(const Args& /*args*/, const Half& /*half*/, int /*step*/) {}
  __device__ void prepare(int /*step*/) const {}

  __device__ void begin(const Half& /*half*/) {
    for (float& sum : sums_) sum = 0.0F;
  }

  __device__ __forceinline__ void multiply(int step, std::uint32_t stage) {
    using Mma = Wgmma<Element<kType>, kRows>;
    const std::uint64_t rows = Rows::descriptor(args_, step * kStageLines);
    Mma::pin(sums_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4 * kStageLines; ++i)
      Mma::from_shared(sums_, this->weights_descriptor(stage, i / 4, i % 4),
                       rows + i * Rows::descriptor_step(args_), false);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    Mma::pin(sums_);
  }

  __device__ const Acc<kRows>& finish() const { return sums_; }

 private:
  const Args& args_;
  Acc<kRows> sums_ = {};
};

// A weight row has one word of scales for each line: a float32, or with kMxfp8 a byte for each of the line's
// four wgmmas.
template <int kBatchRows, bool kMxfp8>
class Fp8Weights : public StoredWeights<DType::kUInt8> {
 public:
  static constexpr int kRows = kBatchRows;
  using Rows = BatchRows<kRows, kIn>;

  // The producer's warp calls it as it loads a stage. Behind the whole ring's weights, a miss in L2 would
  // take longer than the consumer has.
  __device__ static void prefetch_scales(const Args& args, const Half& half, int step) {
    const WeightView& view = args.views[half.index];
    if (view.format != Format::kFp8 && !kMxfp8) return;
    const int line = min((step + 1) * kStageLines - 1, last_line(args));
#pragma unroll
    for (int row = 0; row < kPanelRows; row += gpu::kWarp) {
      const int own = min(half.tile * kPanelRows + row + gpu::lane_index(), args.epilogue.n - 1);
      gpu::prefetch_to_l2(word_of(view.line(kScales, half.expert, own), line));
    }
  }

  __device__ explicit Fp8Weights(const Args& args) : args_(args) {}

  // Before the rows are waited for. The scales would otherwise come from memory once those are there.
  __device__ static void expect(const Args& args, int expert, int first, int end) {
    const int step = args.views[0].format == Format::kFp8Block ? kPanelRows : 1;
    const int row = first * kPanelRows + static_cast<int>(threadIdx.x) / 2 * step;
    if (row < min(end * kPanelRows, args.epilogue.n))
      gpu::prefetch_to_l2(args.views[threadIdx.x % 2].row(expert, row).scales.data);
    __syncwarp();
  }

  __device__ void begin(const Half& half) {
    for (float& sum : sums_) sum = 0.0F;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = min(half.tile * kPanelRows + own_row() + 8 * h, args_.epilogue.n - 1);
      scale_rows_[h] = args_.views[half.index].row(half.expert, row).scales;
    }
  }

  // Before the stage is waited for, which hides these loads.
  __device__ __forceinline__ void prepare(int step) {
#pragma unroll
    for (int i = 0; i < 2 * kStageLines; ++i) {
      const int line = min(step * kStageLines + i / 2, last_line(args_));
      scales_[i / 2][i % 2] = *reinterpret_cast<const std::uint32_t*>(word_of(scale_rows_[i % 2], line));
    }
  }

  __device__ __forceinline__ void multiply(int step, std::uint32_t stage) {
#pragma unroll
    for (int line = 0; line < kStageLines; line += kLinesAtOnce) multiply_lines(step, stage, line);
  }

  __device__ const Acc<kRows>& finish() const { return sums_; }

 private:
  static constexpr int kBlocks = kMxfp8 ? 4 : 1;  // In a line.
  static constexpr int kLinesAtOnce = kMxfp8 ? 1 : kStageLines;

  __device__ static int last_line(const Args& args) {
    return args.views[0].format == Format::kFp8Row ? 0 : (args.k - 1) / kLineBytes;
  }

  __device__ static const std::byte* word_of(const Row& scales, int line) {
    return scales.from(line * kBlocks).data;
  }

  // Each block has accumulators of its own, since it has scales of its own.
  __device__ __forceinline__ void multiply_lines(int step, std::uint32_t stage, int first) {
    using Mma = Wgmma<Element<kIn>, kRows>;
    const std::uint64_t rows = Rows::descriptor(args_, step * kStageLines);
    Acc<kRows> acc[kLinesAtOnce * kBlocks] = {};
    for (auto& one : acc) Mma::pin(one);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4 * kLinesAtOnce; ++i) {
      const int line = first + i % kLinesAtOnce;
      const int k = i / kLinesAtOnce;
      Mma::from_shared(acc[kMxfp8 ? k : line], weights_descriptor(stage, line, k),
                       rows + (4 * line + k) * Rows::descriptor_step(args_), kMxfp8 || k == 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int block = 0; block < kLinesAtOnce * kBlocks; ++block) {
      const int line = first + block / kBlocks;
      Mma::pin(acc[block]);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const std::uint32_t word = scales_[line][half_of(i)];
        const float scale = kMxfp8 ? gpu::decode_e8m0(word >> 8 * block & 0xffU) : __uint_as_float(word);
        sums_[i] =
            fmaf(acc[block][i] * scale, row_scale<kRows>(args_, step * kStageLines + line, i), sums_[i]);
      }
    }
  }

  const Args& args_;
  Acc<kRows> sums_ = {};
  Row scale_rows_[2];
  std::uint32_t scales_[kStageLines][2] = {};
};

}  // namespace tokenyard::sm90::split_k
