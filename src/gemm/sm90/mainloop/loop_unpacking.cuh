// The main loop for quantised weights, as checkpoints store them, with 16-bit rows. Each thread unpacks its
// part of wgmma's A operand in registers. k keeps its own order, so short and tall tiles give the same bits.
//
// Each turn of a loop waits for all its wgmmas. Were one under way when its loop jumps back, ptxas would set
// its A operand's registers aside for the whole kernel, once for each N, and run out.
#pragma once

#include "gemm/sm90/mainloop/swap_ab.cuh"
// After swap_ab.cuh, which configures CuTe.
#include "gemm/sm90/mainloop/unpackers.cuh"
#include "gemm/sm90/mainloop/weight_lines.cuh"

namespace tokenyard::sm90 {

template <SpanUnpacker Unpack, const TileConfig& kConfig, WeightLayout kLayout>
class KLoopUnpacking {
 public:
  static constexpr DType kIn = Unpack::kIn;
  static constexpr float kResultScale = Unpack::kResultScale;
  static constexpr TileConfig kTile = kConfig;
  static constexpr int kWeightSize = 1;
  // With few rows, padding would be much of the tensor cores' work.
  static constexpr int kRowStep = kTile.max_rows < 128 ? 8 : kRowUnit;
  using Scales = ChunkLoader<kTile.weights, kLayout>;

  __device__ KLoopUnpacking(const GemmArgs& args, int consumer)
      : args_(args), rows_(args), lines_(consumer, gpu::lane_index() % 4 * Unpack::kQuadStep) {}

  __device__ void begin(const Tile& tile) { reader_.begin(args_, tile, lines_.row()); }

  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply(Pipeline& pipeline, Acc& acc) {
    if constexpr (kTile.row_lines == 1) {
      multiply_tall<kRows>(pipeline, acc);
    } else {
      multiply_short<kRows>(pipeline, acc);
    }
  }

 private:
  static constexpr int kSpans = kTile.k / kSpan;
  static constexpr int kSpanBytes = kTile.weight_line_bytes / kSpans;

  using Multiplier = Multipliers<Unpack::kWords>;
  using Fragments = std::uint32_t[4][4];  // The A operands of a line's wgmmas.

  // The two spans of this thread's two weight rows that meet one line of the rows.
  struct Line {
    typename Unpack::Codes codes[2][2];
    Multiplier multipliers[2];
  };

  // Two consumers take turns on the tensor cores. Each reads its next stage while its wgmmas run.
  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply_tall(Pipeline& pipeline, Acc& acc) {
    int step = 0;
    reader_.enter(args_, 0);
    Line line = read(pipeline, 0, own_multiplier(pipeline));
#pragma unroll 1
    do {
      const int stage = pipeline.stage();
      Fragments fragments;
      unpack(line, fragments);
      Wgmma<Element<kIn>, kRows>::pin(acc);
      start<kRows>(pipeline, 0, fragments, step == 0, acc);
      reader_.next_stage(args_, pipeline, ++step);
      line = read(pipeline, 0, own_multiplier(pipeline));  // After a tile's last stage, nothing uses it.
      cute::warpgroup_wait<0>();
      Wgmma<Element<kIn>, kRows>::pin(acc);
      pipeline.release(stage);
    } while (step < args_.k_steps);
  }

  // Four consumers hide each other's waits. Where there are registers for it, the second line is unpacked
  // while the first is multiplied.
  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply_short(Pipeline& pipeline, Acc& acc) {
    constexpr int kAhead = kRows <= 48 ? 1 : 0;
    int step = 0;
#pragma unroll 1
    do {
      reader_.enter(args_, step);
      pipeline.await_full();
      const Multiplier own = own_multiplier(pipeline);
      Fragments fragments[1 + kAhead];
      Wgmma<Element<kIn>, kRows>::pin(acc);
#pragma unroll
      for (int line = 0; line < kTile.row_lines; ++line) {
        unpack(read(pipeline, line, own), fragments[line * kAhead]);
        start<kRows>(pipeline, line, fragments[line * kAhead], step == 0 && line == 0, acc);
        if (line >= kAhead) cute::warpgroup_wait<0>();
      }
      Wgmma<Element<kIn>, kRows>::pin(acc);
      pipeline.release(pipeline.stage());
      pipeline.advance();
    } while (++step < args_.k_steps);
    // So that the loop above need not keep them.
#pragma unroll
    for (int i = kRows / 2; i < kTile.max_rows / 2; ++i) acc[i] = 0.0F;
  }

  // Of the stage's span that is this thread's in its quad.
  __device__ __forceinline__ Multiplier own_multiplier(const Pipeline& pipeline) const {
    const int span = gpu::lane_index() % kSpans;
    return Unpack::multipliers(args_, {reader_.at(pipeline, 0, span), reader_.at(pipeline, 1, span)});
  }

  __device__ __forceinline__ Line read(const Pipeline& pipeline, int index, const Multiplier& own) const {
    Line line;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int span = 2 * index + i;
#pragma unroll
      for (int h = 0; h < 2; ++h)
        line.codes[i][h] = Unpack::load(
            [&](int part) { return lines_.address(pipeline, h, span * kSpanBytes / 16 + part); });
#pragma unroll
      for (int word = 0; word < Unpack::kWords; ++word)
        line.multipliers[i].words[word] = __shfl_sync(gpu::kAllLanes, own.words[word], span, kSpans);
    }
    return line;
  }

  __device__ __forceinline__ static void unpack(const Line& line, Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int span = i / 2;
      const int h = i % 2;
      std::uint32_t pairs[4];
      Unpack::unpack(line.codes[span][h], line.multipliers[span], h, pairs);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        std::uint32_t& fragment = fragments[2 * span + pair / 2][pair % 2 * 2 + h];
        fragment = pairs[pair];
        cute::warpgroup_fence_operand(fragment);
      }
    }
  }

  template <int kRows, class Acc>
  __device__ __forceinline__ void start(const Pipeline& pipeline, int line, const Fragments& fragments,
                                        bool zero_init, Acc& acc) const {
    Wgmma<Element<kIn>, kRows>::start_line(acc, fragments, rows_.at(pipeline, line), zero_init);
  }

  const GemmArgs& args_;
  RowDescriptors<kTile.weight_bytes()> rows_;
  WeightLines<kTile.weight_line_bytes> lines_;
  ChunkReader<kTile.weights, kLayout, kSpans> reader_;
};

template <class Unpack, const TileConfig& kConfig, WeightLayout kLayout>
using LoopUnpacking = SwapAbLoop<kLayout, KLoopUnpacking<Unpack, kConfig, kLayout>>;

}  // namespace tokenyard::sm90
