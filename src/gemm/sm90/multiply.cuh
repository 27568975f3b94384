// A consumer's main loop: 64 weight rows by a tile's rows, over all of k.
#pragma once

// wgmma for every multiple of 8 rows, rather than only the common sizes.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cutlass/numeric_types.h>

#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>
#include <utility>

#include "gemm/sm90/pipeline.cuh"

namespace tokenyard::sm90 {

namespace gmma = cute::SM90::GMMA;

// Sum 4j + 2h + e belongs to weight row 8h + lane / 4 of the warp's 16, and to row 8j + 2 (lane % 4) + e.
using Sums = float[kMostTileRows / 2];
inline constexpr int kSumsPerUnit = kRowUnit / 2;

// Describes lines of 128 swizzled bytes, in groups of 8.
__device__ inline std::uint64_t descriptor(const std::byte* lines) {
  cute::GmmaDescriptor result;
  result.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
  result.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
  return result.desc_ | cute::cast_smem_ptr_to_uint(lines) % (1U << 18) / 16;
}

template <DType kType, WeightLayout kLayout, int kRows>
struct Wgmma {
  static constexpr bool kTransposed = kLayout == WeightLayout::kTransposed;
  using Element = std::conditional_t<kType == DType::kBFloat16, cutlass::bfloat16_t, cutlass::half_t>;
  using Op = decltype(gmma::ss_op_selector<Element, Element, float,
                                           cute::Shape<cute::_64, cute::Int<kRows>, cute::_16>,
                                           kTransposed ? gmma::Major::MN : gmma::Major::K, gmma::Major::K>());

  // From one 16 of k to the next, in a descriptor's units of 16 bytes.
  static constexpr int kRowsStep = 2;
  static constexpr int kWeightsStep = kTransposed ? kLineBytes : kRowsStep;

  template <int... kIndex>
  __device__ static void multiply_stage(Sums& sums, std::uint64_t weights, std::uint64_t rows, bool first,
                                        std::integer_sequence<int, kIndex...>) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kTileDepth / 16; ++k) {
      const auto keep = first && k == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One;
      Op::fma(weights + k * kWeightsStep, rows + k * kRowsStep, sums[kIndex]..., keep);
    }
    cute::warpgroup_commit_batch();
  }
};

template <DType kType, WeightLayout kLayout, int kRows>
__device__ __forceinline__ void multiply_rows(const GemmArgs& args, Pipeline& pipeline, int consumer,
                                              Sums& sums) {
  int previous = 0;
  int step = 0;
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) cute::warpgroup_fence_operand(sums[i]);
#pragma unroll 1
  do {
    pipeline.await_full();
    Wgmma<kType, kLayout, kRows>::multiply_stage(
        sums, descriptor(pipeline.weights() + consumer * kWeightBytes / kConsumers),
        descriptor(pipeline.rows()), step == 0, std::make_integer_sequence<int, kRows / 2>{});
    // This stage's products are queued before the last one's finish, so the tensor cores never run dry.
    cute::warpgroup_wait<1>();
    if (step > 0) pipeline.release(previous);
    previous = pipeline.stage();
    pipeline.advance();
  } while (++step < args.depth_steps);
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) cute::warpgroup_fence_operand(sums[i]);
  pipeline.release(previous);
}

// wgmma's size is part of the instruction, so each size has its own loop. This finds it by bisection.
template <DType kType, WeightLayout kLayout, int kLeast = 1, int kMost = kMostTileRows / kRowUnit>
__device__ __forceinline__ void multiply(const GemmArgs& args, Pipeline& pipeline, int consumer, int units,
                                         Sums& sums) {
  if constexpr (kLeast == kMost) {
    multiply_rows<kType, kLayout, kLeast * kRowUnit>(args, pipeline, consumer, sums);
  } else if (constexpr int kMiddle = (kLeast + kMost) / 2; units <= kMiddle) {
    multiply<kType, kLayout, kLeast, kMiddle>(args, pipeline, consumer, units, sums);
  } else {
    multiply<kType, kLayout, kMiddle + 1, kMost>(args, pipeline, consumer, units, sums);
  }
}

}  // namespace tokenyard::sm90
