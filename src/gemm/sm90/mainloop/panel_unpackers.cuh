// Each format's way from repacked weights to wgmma's A operand. gemm/common/panels.h has put a thread's 8
// weights of a span in one word, in the order that takes the fewest instructions here.
#pragma once

#include <cutlass/numeric_types.h>

#include <concepts>
#include <cstdint>

#include "formats/cuda/unpack_4_bit.cuh"
#include "gemm/common/panels.h"
#include "gemm/sm90/wgmma.cuh"

namespace tokenyard::sm90 {

// Where a thread finds one of its weight rows, from the start of a unit.
//
// INT4 has one or two scales there, and up to two zero points. So that one kernel takes all of those without
// a branch, it loads the word that they lie in, and a permute gives each span its own.
struct PanelRow {
  std::uint32_t elements;
  std::uint32_t scales;
  std::uint32_t zero_points;
  std::uint32_t scale_digits;
  std::uint32_t zero_point_digits;

  PanelRow() = default;

  // Of the panel that starts `panel` bytes further on.
  __device__ PanelRow(const UnitLayout& layout, int panel, int row, bool int4)
      : elements(panel + UnitLayout::elements(row, gpu::lane_index() % 4)),
        scales(panel + (layout.scales(row) & (int4 ? ~3 : ~0))),
        zero_points(panel + (layout.zero_point_bytes == 0 ? 0 : layout.zero_points(row) & ~3)),
        scale_digits(layout.scale_bytes == 4 ? 0x3210 : 0x1010 + row % 2 * 0x2222),
        zero_point_digits(layout.zero_point_bytes == 0   ? 0x5454
                          : layout.zero_point_bytes == 1 ? 0x5050 + row % 4 * 0x0101
                                                         : 0x5150 + row % 2 * 0x0202) {}

  // These two have a half for each span. `high` is the top byte of a zero point's.
  __device__ std::uint32_t int4_scales(std::uint32_t unit) const {
    return gpu::permute(gpu::load_widened<4>(unit + scales, 0), 0, scale_digits);
  }
  __device__ std::uint32_t int4_zero_points(std::uint32_t unit, std::uint32_t high) const {
    return gpu::permute(gpu::load_widened<4>(unit + zero_points, 0), high << 8 | kDefaultZeroPoint,
                        zero_point_digits);
  }
};

// Takes one span of one weight row to 4 registers of 16-bit weights, or to 2 of FP8.
template <class Unpack>
concept PanelUnpacker =
    requires(const PanelRow& row, std::uint32_t unit, DType scale_type, const typename Unpack::Scales& scales,
             std::uint32_t word, int span, std::uint32_t (&to)[Unpack::kIn == DType::kUInt8 ? 2 : 4]) {
      typename Unpack::Weight;                                 // The A operand's elements.
      { Unpack::kResultScale } -> std::convertible_to<float>;  // The weights come out smaller by this.
      {
        Unpack::kWideBlocks
      } -> std::convertible_to<bool>;  // Whether it is INT4, whose blocks may span two units.
      { Unpack::load(row, unit, scale_type) } -> std::same_as<typename Unpack::Scales>;
      Unpack::unpack(word, scales, span, to);
    };

template <DType kType, Format kFormat>
struct PanelE2m1 {
  using Scaling = gpu::Unpacker<kType, kFormat>;
  using Weight = Element<kType>;
  static constexpr DType kIn = kType;
  static constexpr float kResultScale = static_cast<float>(std::uint64_t{1} << Scaling::kShrinkBits);
  static constexpr bool kWideBlocks = false;
  static constexpr bool kRescales = false;
  static constexpr int kBlocks = kWordSpan / block_width(kFormat);

  // Half a word for each block.
  struct Scales {
    std::uint32_t multipliers[kBlocks];
  };

  __device__ static Scales load(const PanelRow& row, std::uint32_t unit, DType /*scale_type*/) {
    const std::uint32_t stored = gpu::load_widened<2 * kBlocks>(unit + row.scales, 0);
    Scales scales;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) scales.multipliers[i] = Scaling::multipliers(stored >> 16 * i);
    return scales;
  }

  __device__ static void unpack(std::uint32_t word, const Scales& by, int span, std::uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int block = (4 * span + i) * kBlocks / 4;
      pairs[i] = Scaling::unpack(word, i, gpu::Pairs<kType>::twice(by.multipliers[block / 2], block % 2));
    }
  }
};

// The scales have the rows' type.
template <DType kType>
struct PanelInt4 {
  using Weight = Element<kType>;
  static constexpr DType kIn = kType;
  static constexpr float kResultScale = 1.0F;
  static constexpr bool kWideBlocks = true;
  static constexpr bool kRescales = false;

  // Each has a half for each span.
  struct Scales {
    std::uint32_t scales;
    std::uint32_t zero_points;
  };

  __device__ static Scales load(const PanelRow& row, std::uint32_t unit, DType /*scale_type*/) {
    return {row.int4_scales(unit), row.int4_zero_points(unit, gpu::Int4Pairs<kType>::kBase >> 24)};
  }

  __device__ static void unpack(std::uint32_t word, const Scales& by, int span, std::uint32_t (&pairs)[4]) {
    using P = gpu::Pairs<kType>;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = gpu::Int4Pairs<kType>::unpack(word >> 4 * i, P::twice(by.zero_points, span),
                                               P::twice(by.scales, span));
  }
};

// The two unpackers to FP8 leave a factor out of each weight row, which unit() gives. With kRescales, it
// changes from one line of the rows to the next.

// E2M1 to E5M2, by byte permutes on a table that has the block's place folded in. See RebasedScales.
struct PanelMxfp4Fp8 {
  using Weight = cutlass::float_e5m2_t;
  using Scales = std::uint32_t;
  static constexpr DType kIn = DType::kUInt8;
  static constexpr float kResultScale = 1.0F;
  static constexpr bool kWideBlocks = false;
  static constexpr bool kRescales = false;

  __device__ static Scales load(const PanelRow& row, std::uint32_t unit, DType /*scale_type*/) {
    return gpu::load_widened<2>(unit + row.scales, 0);
  }

  // At place 0, E2M1's 0.5 is the least normal E5M2, 2^-14.
  __device__ static float unit(Scales scales) {
    return __uint_as_float(RebasedScales::base(scales) + 13 << 23);
  }

  __device__ static void unpack(std::uint32_t word, Scales scales, int span, std::uint32_t (&fours)[2]) {
    // As RebasedScales::place, but a dot product spares the logic unit, which all else here needs.
    const std::uint32_t place = __dp4a(scales & RebasedScales::kPlaceMask * 0x0101U, 1U << 8 * span, 0U);
    const std::uint32_t low = 0x0a080400U + place * 0x04040400U;
    const std::uint32_t high = 0x12100e0cU + place * 0x04040404U;
    const std::uint32_t magnitudes = word & 0x77777777U;
    fours[0] = gpu::lop3<gpu::kAndOr>(word, 0x80808080U, gpu::permute(low, high, magnitudes));
    fours[1] = gpu::lop3<gpu::kAndOr>(word << 4, 0x80808080U, gpu::permute(low, high, magnitudes >> 16));
  }
};

// An integer up to 16 already is the E4M3 of 2^-9 times itself, so only a magnitude and a sign are needed.
struct PanelInt4Fp8 {
  using Weight = cutlass::float_e4m3_t;
  static constexpr DType kIn = DType::kUInt8;
  static constexpr float kResultScale = 512.0F;
  static constexpr bool kWideBlocks = true;
  static constexpr bool kRescales = true;

  struct Scales {
    float scale;
    std::uint32_t zero_points;  // The same in each byte.
  };

  __device__ static Scales load(const PanelRow& row, std::uint32_t unit, DType scale_type) {
    const std::uint32_t bits = row.int4_scales(unit);
    return {scale_type == DType::kFloat16 ? gpu::unpack<DType::kFloat16>(bits).x
                                          : gpu::unpack<DType::kBFloat16>(bits).x,
            row.int4_zero_points(unit, 0) * 0x0101U};
  }

  __device__ static float unit(const Scales& of) { return of.scale; }

  __device__ static void unpack(std::uint32_t word, const Scales& by, int /*span*/,
                                std::uint32_t (&fours)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t codes = word >> 4 * i & 0x0f0f0f0fU;
      const std::uint32_t signs = by.zero_points + 0x80808080U - codes;
      fours[i] = gpu::lop3<gpu::kAndOr>(signs, 0x80808080U, __vabsdiffu4(codes, by.zero_points));
    }
  }
};

// A thread's part of the weights that meet one line of the rows, which is four wgmmas.
template <PanelUnpacker Unpack>
class PanelLine {
 public:
  static constexpr bool kFp8 = Unpack::kIn == DType::kUInt8;
  static constexpr int kUnits = kFp8 ? 2 : 1;
  using Fragments = std::uint32_t[4][4];

  // The index-th of the line's units. It is the panel's unit `number`, and lies at `address`.
  __device__ __forceinline__ void load(const UnitLayout& layout, DType scale_type, const PanelRow (&rows)[2],
                                       int index, int number, std::uint32_t address) {
    const bool has_scales = !Unpack::kWideBlocks || (kFp8 ? index == 0 : layout.has_scales(number));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      words_[index][h] = gpu::in_shared<uint2>(address + rows[h].elements);
      if (has_scales) scales_[index][h] = Unpack::load(rows[h], address, scale_type);
    }
  }

  __device__ __forceinline__ void unpack(Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 4 * kUnits; ++i) {
      const int unit = i / 4;
      const int span = i / 2 % 2;
      const int h = i % 2;
      constexpr int kRegisters = kFp8 ? 2 : 4;
      std::uint32_t registers[kRegisters];
      Unpack::unpack(span == 0 ? words_[unit][h].x : words_[unit][h].y,
                     scales_[Unpack::kWideBlocks ? 0 : unit][h], span, registers);
#pragma unroll
      for (int j = 0; j < kRegisters; ++j) {
        std::uint32_t& fragment = fragments[i / 2 * kRegisters / 2 + j / 2][j % 2 * 2 + h];
        fragment = registers[j];
        cute::warpgroup_fence_operand(fragment);
      }
    }
  }

  __device__ float unit(int h) const { return Unpack::unit(scales_[0][h]); }

 private:
  uint2 words_[kUnits][2] = {};
  typename Unpack::Scales scales_[kUnits][2] = {};
};

}  // namespace tokenyard::sm90
