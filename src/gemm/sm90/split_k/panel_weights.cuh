// Repacked weights, which are unpacked in registers as in the grouped GEMM. That is most of the work, so with
// more rows the grouped GEMM, which has more warps, is faster than a wide kernel.
#pragma once

#include "gemm/sm90/mainloop/panel_unpackers.cuh"
#include "gemm/sm90/split_k/mainloop.cuh"
#include "gemm/tma/bulk_copy.cuh"

namespace tokenyard::sm90::split_k {

// kRowBlocks is for FP8 rows with a scale for each line, and not one in all.
template <PanelUnpacker Unpack, bool kRowBlocks = false>
class PanelWeights {
 public:
  static constexpr int kRows = kNarrowRows;
  using Rows = BatchRows<kRows, Unpack::kIn>;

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
    std::uint64_t rows = Rows::descriptor(args_, step * kLines);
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
    Acc<kRows> acc = {};
#pragma unroll
    for (int number = 0; number < kLines; ++number, rows += 4 * Rows::descriptor_step(args_)) {
      typename Line::Fragments fragments;
      line.unpack(fragments);
      float scales[2] = {1.0F, 1.0F};
      if constexpr (Line::kFp8) {
        for (int h = 0; h < 2; ++h) scales[h] = line.unit(h);
      }
      Mma::pin(acc);
      Mma::start_line(acc, fragments, rows, kScalesLines || number == 0, Rows::descriptor_step(args_));
      if (number + 1 < kLines) read(number + 1);
      cute::warpgroup_wait<0>();
      Mma::pin(acc);
      if (kScalesLines || number + 1 == kLines) {
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) {
          const float of_row = kRowBlocks ? row_scale<kRows>(args_, step * kLines + number, i) : 1.0F;
          sums_[i] = fmaf(acc[i] * of_row, scales[half_of(i)], sums_[i]);
        }
      }
    }
  }

  __device__ const Acc<kRows>& finish() {
    if constexpr (Line::kFp8 && !kRowBlocks) {
      for (int i = 0; i < kRows / 2; ++i) sums_[i] *= row_scale<kRows>(args_, 0, i);
    }
    return sums_;
  }

 private:
  using Line = PanelLine<Unpack>;
  using Mma = Wgmma<Element<kIn>, kRows, gmma::Major::K, gmma::Major::K, typename Unpack::Weight>;
  static constexpr int kLines = kStageUnits / Line::kUnits;
  static constexpr bool kScalesLines = Unpack::kRescales || kRowBlocks;

  const Args& args_;
  PanelRow rows_[2];
  Acc<kRows> sums_ = {};
};

}  // namespace tokenyard::sm90::split_k
