// The two kinds of weights: how the producer loads a stage of them, and how a consumer multiplies it.
#pragma once

#include "gemm/sm90/mainloop/panel_unpackers.cuh"
#include "gemm/sm90/split_k/rows.cuh"
#include "gemm/tma/bulk_copy.cuh"
#include "gemm/tma/cache_hints.cuh"

namespace tokenyard::sm90::split_k {

// Accumulator 2h + e is of weight row own_row() + 8h, and of the batch's row 2 (lane % 4) + e.
using Acc = float[4];

__device__ inline int own_row() {
  return static_cast<int>(threadIdx.x) % kWarpgroup / gpu::kWarp * 16 + gpu::lane_index() / 4;
}

// One half of a tile.
struct Half {
  int expert;
  int tile;
  int index;

  __device__ void advance(const Args& args) {
    if (++index < args.halves) return;
    index = 0;
    ++tile;
  }
};

__device__ inline std::uint64_t weight_policy(const Args& args) {
  return args.evict_weights_first ? tma::kEvictFirst : tma::kEvictNormal;
}

template <DType kIn>
__device__ std::uint64_t rows_descriptor(const Args& args, unsigned line) {
  return BatchRows<kIn>::descriptor(args) + 4 * line * static_cast<unsigned>(args.descriptor_step);
}

// Of accumulator i's FP8 row, in that line.
__device__ inline float row_scale(const Args& args, int line, int i) {
  return BatchRows<DType::kUInt8>::scale(args, min(gpu::lane_index() % 4 * 2 + i % 2, args.batch_rows - 1),
                                         line);
}

// FP8 weights as checkpoints store them. wgmma reads them from shared memory. A weight row has one word of
// scales for each line: a float32, or with kMxfp8 a byte for each of the line's four wgmmas.
template <bool kMxfp8>
class Fp8Weights {
 public:
  static constexpr DType kIn = DType::kUInt8;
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
                                   (step * kStageLines + line) * kLineBytes, half.tile * kPanelRows,
                                   half.expert);
    }
    return kStageLines * kBoxBytes;
  }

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
    const int row = first * kPanelRows + static_cast<int>(threadIdx.x) / 2;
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

  __device__ const Acc& finish() const { return sums_; }

 private:
  static constexpr int kBoxBytes = kPanelRows * kLineBytes;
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
    using Mma = Wgmma<Element<kIn>, kMaxBatch>;
    const std::uint64_t rows = rows_descriptor<kIn>(args_, step * kStageLines);
    Acc acc[kLinesAtOnce * kBlocks] = {};
    for (Acc& one : acc) Mma::pin(one);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4 * kLinesAtOnce; ++i) {
      const int line = first + i % kLinesAtOnce;
      const int k = i / kLinesAtOnce;
      Mma::from_shared(acc[kMxfp8 ? k : line],
                       descriptor(stage) + (line * kBoxBytes / 16 + k * kDescriptorStep),
                       rows + (4 * line + k) * args_.descriptor_step, kMxfp8 || k == 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int block = 0; block < kLinesAtOnce * kBlocks; ++block) {
      const int line = first + block / kBlocks;
      Mma::pin(acc[block]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t word = scales_[line][i / 2];
        const float scale = kMxfp8 ? gpu::decode_e8m0(word >> 8 * block & 0xffU) : __uint_as_float(word);
        sums_[i] = fmaf(acc[block][i] * scale, row_scale(args_, step * kStageLines + line, i), sums_[i]);
      }
    }
  }

  const Args& args_;
  Acc sums_ = {};
  Row scale_rows_[2];
  std::uint32_t scales_[kStageLines][2] = {};
};

// Repacked weights, which are unpacked in registers as in the grouped GEMM.
// kRowBlocks is for FP8 rows with a scale for each line, and not one in all.
template <PanelUnpacker Unpack, bool kRowBlocks = false>
class PanelWeights {
 public:
  static constexpr DType kIn = Unpack::kIn;
  static constexpr float kResultScale = Unpack::kResultScale;

  __device__ static void prefetch(const Args& /*args*/) {}

  __device__ static int load(const Args& args, const Half& half, int step, std::uint32_t to,
                             std::uint64_t* barrier) {
    const PanelArgs& all = args.panels;
    const int start = step * args.layout.stage_bytes;
    const int bytes = min(args.layout.stage_bytes, all.halves[0].panel_bytes - start);
    tma::load_bulk(to, all.halves[half.index].at(half.expert, half.tile) + start, bytes,
                   gpu::shared_address(barrier), weight_policy(args));
    return bytes;
  }

  __device__ explicit PanelWeights(const Args& args)
      : args_(args),
        rows_{{args.panels.layout, 0, own_row(), Unpack::kWideBlocks},
              {args.panels.layout, 0, own_row() + 8, Unpack::kWideBlocks}} {}

  __device__ void begin(const Half& /*half*/) {
    for (float& sum : sums_) sum = 0.0F;
  }

  __device__ static void expect(const Args& /*args*/, int /*expert*/, int /*first*/, int /*end*/) {}
  __device__ static void prefetch_scales(const Args& /*args*/, const Half& /*half*/, int /*step*/) {}
  __device__ void prepare(int /*step*/) const {}

  // Units past the last repeat the first. The rows are zeros there.
  __device__ __forceinline__ void multiply(int step, std::uint32_t stage) {
    const PanelArgs& all = args_.panels;
    const int units = all.units - step * kStageUnits;
    std::uint64_t rows = rows_descriptor<kIn>(args_, step * kLines);
    Line line;
    const auto read = [&](int number) {
#pragma unroll
      for (int index = 0; index < Line::kUnits; ++index) {
        const int unit = number * Line::kUnits + index;
        line.load(all.layout, all.scale_type, rows_, index, unit,
                  stage + (unit > 0 && unit < units ? all.unit_starts[unit] : 0));
      }
    };
    read(0);
    Acc acc = {};
#pragma unroll
    for (int number = 0; number < kLines; ++number, rows += 4 * args_.descriptor_step) {
      typename Line::Fragments fragments;
      line.unpack(fragments);
      float scales[2] = {1.0F, 1.0F};
      if constexpr (Line::kFp8) {
        for (int h = 0; h < 2; ++h) scales[h] = line.unit(h);
      }
      Mma::pin(acc);
      Mma::start_line(acc, fragments, rows, kScalesLines || number == 0, args_.descriptor_step);
      if (number + 1 < kLines) read(number + 1);
      cute::warpgroup_wait<0>();
      Mma::pin(acc);
      if (kScalesLines || number + 1 == kLines) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float of_row = kRowBlocks ? row_scale(args_, step * kLines + number, i) : 1.0F;
          sums_[i] = fmaf(acc[i] * of_row, scales[i / 2], sums_[i]);
        }
      }
    }
  }

  __device__ const Acc& finish() {
    if constexpr (Line::kFp8 && !kRowBlocks) {
      for (int i = 0; i < 4; ++i) sums_[i] *= row_scale(args_, 0, i);
    }
    return sums_;
  }

 private:
  using Line = PanelLine<Unpack>;
  using Mma = Wgmma<Element<kIn>, kMaxBatch, gmma::Major::K, gmma::Major::K, typename Unpack::Weight>;
  static constexpr int kLines = kStageUnits / Line::kUnits;
  static constexpr bool kScalesLines = Unpack::kRescales || kRowBlocks;

  const Args& args_;
  PanelRow rows_[2];
  Acc sums_ = {};
};

}  // namespace tokenyard::sm90::split_k
