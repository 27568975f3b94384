// wgmma, on plain arrays of registers.
#pragma once

#include <cutlass/numeric_types.h>

#include <cstddef>
#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>
#include <type_traits>
#include <utility>

#include "core/cuda/device.cuh"
#include "gemm/sm90/args.h"

namespace tokenyard::sm90 {

namespace gmma = cute::SM90::GMMA;

// From 32 bytes of a line to the next 32, in a descriptor's units of 16 bytes.
inline constexpr int kDescriptorStep = 2;

template <DType kType>
using Element =
    std::conditional_t<kType == DType::kUInt8, cutlass::float_e4m3_t,
                       std::conditional_t<kType == DType::kBFloat16, cutlass::bfloat16_t, cutlass::half_t>>;

// Describes lines of 128 swizzled bytes, in groups of 8. If they run across k and one is not wide enough, the
// next columns' lines are `panel_bytes` on.
__device__ inline std::uint64_t descriptor(std::uint32_t lines, int panel_bytes = 0) {
  cute::GmmaDescriptor result;
  result.bitfield.leading_byte_offset_ = panel_bytes / 16;
  result.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
  result.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
  return result.desc_ | lines % (1U << 18) / 16;
}

// An M of 64, an N of kN and 32 bytes of k, into the first kN / 2 of a thread's accumulators. Accumulator
// 4j + 2h + e belongs to row 8h + lane / 4 of the warp's 16, and to column 8j + 2 (lane % 4) + e.
template <class Element, int kN, gmma::Major kMajor = gmma::Major::K, gmma::Major kMajorOfB = gmma::Major::K,
          class ElementOfA = Element>
class Wgmma {
 public:
  // `zero_init` overwrites the accumulators.
  template <int kAcc>
  __device__ static void from_shared(float (&acc)[kAcc], std::uint64_t a, std::uint64_t b, bool zero_init) {
    using Op = decltype(gmma::ss_op_selector<Element, Element, float, Shape, kMajor, kMajorOfB>());
    issue<Op, 0>(Indices{}, acc, zero_init, a, b);
  }

  template <int kAcc, int kFirst = 0>
  __device__ static void from_registers(float (&acc)[kAcc], const std::uint32_t (&a)[4], std::uint64_t b,
                                        bool zero_init) {
    if constexpr (kN > 256) {
      // Past the widest instruction, a second takes the rest of B's lines.
      Part<256>::from_registers(acc, a, b, zero_init);
      Part<kN - 256>::template from_registers<kAcc, 128>(acc, a, b + 256 * kLineBytes / 16, zero_init);
    } else {
      using Op =
          decltype(gmma::rs_op_selector<ElementOfA, Element, float, Shape, gmma::Major::K, gmma::Major::K>());
      issue<Op, kFirst>(Indices{}, acc, zero_init, a[0], a[1], a[2], a[3], b);
    }
  }

  // One batch, for a whole line of B. `step` is from one wgmma's descriptor to the next.
  template <int kAcc>
  __device__ __forceinline__ static void start_line(float (&acc)[kAcc], const std::uint32_t (&a)[4][4],
                                                    std::uint64_t b, bool zero_init,
                                                    std::uint64_t step = kDescriptorStep) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) from_registers(acc, a[k], b + k * step, zero_init && k == 0);
    cute::warpgroup_commit_batch();
  }

  // Keeps the compiler from moving any use of the accumulators across this point.
  template <int kAcc>
  __device__ static void pin(float (&acc)[kAcc]) {
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) cute::warpgroup_fence_operand(acc[i]);
  }

 private:
  template <int kPartN>
  using Part = Wgmma<Element, kPartN, kMajor, kMajorOfB, ElementOfA>;
  using Shape = cute::Shape<cute::_64, cute::Int<kN>, cute::Int<32 / sizeof(Element)>>;
  using Indices = std::make_integer_sequence<int, kN / 2>;

  template <class Op, int kFirst, int... kIndex, int kAcc, class... Operands>
  __device__ static void issue(std::integer_sequence<int, kIndex...> /*indices*/, float (&acc)[kAcc],
                               bool zero_init, Operands... operands) {
    Op::fma(operands..., acc[kFirst + kIndex]..., zero_init ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }
};

}  // namespace tokenyard::sm90
