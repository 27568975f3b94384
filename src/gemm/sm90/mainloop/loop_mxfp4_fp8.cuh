// The main loop for MXFP4 weights with FP8 rows, on the FP8 tensor cores. Each thread turns its part of
// wgmma's A operand into E4M3, exactly, by byte permutes on a table that has the block's scale folded in.
//
// E4M3 has room for E2M1 under only 12 scales. So each weight row has a window of 12 exponents, and its
// accumulators count in units that go with the window. A wgmma takes one block of each weight row. If that
// block's scale is outside the window, the window moves, and the accumulators are first multiplied by the
// power of two that makes up for it. A stage in which that happens takes its wgmmas one by one.
#pragma once

#include "gemm/sm90/mainloop/swap_ab.cuh"
// After swap_ab.cuh, which configures CuTe.
#include "gemm/sm90/mainloop/scales.cuh"
#include "gemm/sm90/mainloop/weight_lines.cuh"

namespace tokenyard::sm90 {

// One weight row's window. Exponents are as E8M0 stores them.
class ExponentWindow {
 public:
  static constexpr int kWidth = 12;

  ExponentWindow() = default;
  __device__ explicit ExponentWindow(int centre)
      : low_(min(max(centre - kWidth / 2, 0), kNan - kWidth)), highest_(low_) {}

  // Under kWidth if the window has the exponent.
  __device__ std::uint32_t place_of(int exponent) const { return exponent - low_; }

  // Moves as little as it can to take in a block's exponent, and returns the accumulators' factor. It clears
  // the codes of a block so small that they could overflow.
  __device__ float take_in(int exponent, std::uint32_t (&codes)[2]) {
    const int low = min(max(low_, exponent - (kWidth - 1)), exponent);
    highest_ = max(highest_, exponent == kNan ? kSpoiled : low);
    if (low < highest_ - kMostFall) {
      codes[0] = codes[1] = 0;
      return 1.0F;
    }
    const float factor = power_of_two(max(127 + low_ - low, 0));
    low_ = low;
    return factor;
  }

  // What an accumulator of 1 stands for.
  __device__ float unit() const { return highest_ == kSpoiled ? quiet_nan() : power_of_two(low_ + 5); }

  // Four codes as four E4M3. The window's lowest exponent makes E2M1's 0.5 the least normal E4M3, 2^-6.
  // `ones` has a 1 in each byte.
  __device__ std::uint32_t to_e4m3(std::uint32_t codes, int exponent, std::uint32_t ones) const {
    const std::uint32_t place = place_of(exponent);
    const std::uint32_t negative =
        gpu::permute(0x94908880U + place * 0x08080800U, 0xa4a09c98U + place * 0x08080808U, codes & 0x7777U);
    const std::uint32_t is_positive = gpu::permute(ones, ones, codes);
    return negative - is_positive * 0x80U;
  }

 private:
  static constexpr int kNan = 255;
  static constexpr int kSpoiled = 1024;  // For highest_, after a NaN.
  static constexpr int kMostFall = 80;   // Sums stay under 2^40, so 2^80 times one still is a float32.

  __device__ static float power_of_two(int biased) { return __int_as_float(biased << 23); }

  int low_ = 0;
  int highest_ = 0;  // That low_ has been.
};

template <const TileConfig& kConfig, WeightLayout kLayout>
class KLoopMxfp4Fp8 {
 public:
  static constexpr DType kIn = DType::kUInt8;
  static constexpr float kResultScale = 1.0F;
  static constexpr TileConfig kTile = kConfig;
  static constexpr int kWeightSize = 1;
  static constexpr int kRowStep = kRowUnit;
  using Scales = ChunkLoader<kTile.weights, kLayout>;

  __device__ KLoopMxfp4Fp8(const GemmArgs& args, int consumer)
      : args_(args), consumer_(consumer), lines_(consumer, gpu::lane_index() % 4 * 2) {}

  __device__ void begin(const Tile& tile) { reader_.begin(args_, tile, lines_.row()); }

  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply(Pipeline& pipeline, Acc& acc) {
    using Mma = Wgmma<Element<kIn>, kRows>;
    int step = 0;
    reader_.enter(args_, 0);
    Span spans[kSpans];
    read(pipeline, spans);
    ExponentWindow windows[2] = {ExponentWindow(spans[0].exponents[0]),
                                 ExponentWindow(spans[0].exponents[1])};
#pragma unroll 1
    do {
      const bool first = step == 0;
      const int stage = pipeline.stage();
      const std::uint64_t rows = descriptor(pipeline.operands() + kTile.weight_bytes());
      if (__builtin_expect(any_outside(windows, spans), 0)) {
        multiply_moving<kRows>(pipeline, windows, rows, first, acc);
        reader_.next_stage(args_, pipeline, ++step);
        read(pipeline, spans);
      } else {
        std::uint32_t fragments[kSpans][4];
#pragma unroll
        for (int k = 0; k < kSpans; ++k) unpack(windows, spans[k], fragments[k]);
        Mma::pin(acc);
        Mma::start_line(acc, fragments, rows, first);
        reader_.next_stage(args_, pipeline, ++step);
        read(pipeline, spans);  // After a tile's last stage, nothing uses them.
        cute::warpgroup_wait<0>();
        Mma::pin(acc);
      }
      pipeline.release(stage);
    } while (step < args_.k_steps);
    scale_weight_rows<kRows>(acc, windows[0].unit(), windows[1].unit());
  }

 private:
  static constexpr int kSpans = kTile.k / kSpan;

  // Of this thread's two weight rows. Thread t of a quad has weights 4t to 4t + 3 of each 16.
  struct Span {
    std::uint32_t codes[2][2];
    int exponents[2];
  };

  __device__ __forceinline__ Span read(const Pipeline& pipeline, int span) const {
    Span stored;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      stored.exponents[h] = static_cast<int>(reader_.at(pipeline, h, span).template scale<1>());
      for (int i = 0; i < 2; ++i)
        stored.codes[h][i] =
            gpu::load_widened<2>(lines_.address(pipeline, 0, span), 8 * i + 8 * h * kTile.weight_line_bytes);
    }
    return stored;
  }

  __device__ __forceinline__ void read(const Pipeline& pipeline, Span (&spans)[kSpans]) const {
#pragma unroll
    for (int k = 0; k < kSpans; ++k) spans[k] = read(pipeline, k);
  }

  // In the whole warpgroup, whose warps must all take the same wgmmas.
  __device__ __forceinline__ bool any_outside(const ExponentWindow (&windows)[2],
                                              const Span (&spans)[kSpans]) const {
    std::uint32_t furthest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i)
      furthest = max(furthest, windows[i % 2].place_of(spans[i / 2].exponents[i % 2]));
    std::uint32_t any = 0;
    asm volatile(
        "{ .reg .pred p; setp.ge.u32 p, %1, %2; bar.red.or.pred p, %3, %4, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"(furthest), "n"(ExponentWindow::kWidth), "r"(1 + consumer_), "n"(kWarpgroup));
    return __any_sync(gpu::kAllLanes, any != 0) != 0;  // So that ptxas knows that the warp agrees.
  }

  __device__ __forceinline__ void unpack(const ExponentWindow (&windows)[2], const Span& span,
                                         std::uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = windows[i % 2].to_e4m3(span.codes[i % 2][i / 2], span.exponents[i % 2], ones_);
      cute::warpgroup_fence_operand(fragment[i]);
    }
  }

  // One stage, a wgmma at a time.
  template <int kRows, class Acc>
  __device__ __forceinline__ void multiply_moving(const Pipeline& pipeline, ExponentWindow (&windows)[2],
                                                  std::uint64_t rows, bool first, Acc& acc) const {
    using Mma = Wgmma<Element<kIn>, kRows>;
#pragma unroll 1
    for (int k = 0; k < kSpans; ++k) {
      Span span = read(pipeline, k);
      const float factor = windows[0].take_in(span.exponents[0], span.codes[0]);
      scale_weight_rows<kRows>(acc, factor, windows[1].take_in(span.exponents[1], span.codes[1]));
      std::uint32_t fragment[4];
      unpack(windows, span, fragment);
      Mma::pin(acc);
      cute::warpgroup_arrive();
      Mma::from_registers(acc, fragment, rows + k * kDescriptorStep, first && k == 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      Mma::pin(acc);
    }
  }

  const GemmArgs& args_;
  int consumer_;
  WeightLines<kTile.weight_line_bytes> lines_;
  ChunkReader<kTile.weights, kLayout, kSpans> reader_;
  // Hidden from ptxas, which would otherwise move the constant to a register again for each use.
  std::uint32_t ones_ = gpu::held(0x01010101U + threadIdx.x) - threadIdx.x;
};

template <const TileConfig& kConfig, WeightLayout kLayout>
using LoopMxfp4Fp8 = SwapAbLoop<kLayout, KLoopMxfp4Fp8<kConfig, kLayout>>;

}  // namespace tokenyard::sm90
