// The Epilogue that takes a swap_ab tile as the gradient of an activation's result. The sink transposes the
// accumulators into shared memory, as if to store them, and each thread then finishes 8 neighbouring values
// at a time from there. It has four outputs, which it writes itself.
//
// The tensor cores stand idle meanwhile, so it has no branches and works out no address twice.
// Prefetching the preactivation into L2 gains nothing.
#pragma once

#include <cuda/std/array>
#include <cuda/std/utility>
#include <type_traits>

#include "gemm/common/cuda/derivative.cuh"
#include "gemm/sm90/epilogue/swap_ab_sink.cuh"

namespace tokenyard::sm90 {

// One thread's place in a matrix, which may be absent. Each access moves it down kRows.
template <int kRows = kRowUnit>
class Cursor {
 public:
  __device__ Cursor(const Matrix& matrix, int row, int column)
      : matrix_(matrix), at_(matrix.row(row).from(column).data) {}

  __device__ __forceinline__ void load(bool wanted, uint4& to) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
        : "l"(next()), "r"(flag(wanted)));
  }
  __device__ __forceinline__ void load(bool wanted, float& to) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.f32 %0, [%1];}"
                 : "+f"(to)
                 : "l"(next()), "r"(flag(wanted)));
  }
  __device__ __forceinline__ void store(bool wanted, uint4 from) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3};}" ::"r"(from.x),
        "r"(from.y), "r"(from.z), "r"(from.w), "l"(next()), "r"(flag(wanted)));
  }
  __device__ __forceinline__ void store(bool wanted, float from) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%1], %0;}" ::"f"(from), "l"(next()),
                 "r"(flag(wanted)));
  }

 private:
  __device__ unsigned flag(bool wanted) const { return wanted && matrix_ ? 1 : 0; }
  __device__ std::byte* next() { return cuda::std::exchange(at_, at_ + kRows * matrix_.row_step); }

  const Matrix& matrix_;
  std::byte* at_;
};

template <class Loop, class Sink>
class DerivativeEpilogue {
  using Acc = typename Loop::Acc;
  static constexpr int kSubtileRows = Sink::kSubtileRows;
  static_assert(Sink::kColumns == kDotColumns);

 public:
  __device__ DerivativeEpilogue(const GemmArgs& args, int /*consumer*/)
      : job_(static_cast<const TrainingArgs&>(args).derivative) {}

  __device__ void begin(const Tile& /*tile*/) const {}

  __device__ __forceinline__ void finish(const Acc& acc, const Tile& tile, Sink& sink) const {
    if (sink.first_column(tile) >= job_.width) return;
    gpu::with_partials(job_.activation,
                       [&](auto partials_at) { differentiate(acc, tile, sink, partials_at); });
  }

 private:
  template <class PartialsAt>
  __device__ __forceinline__ void differentiate(const Acc& acc, const Tile& tile, Sink& sink,
                                                PartialsAt partials_at) const {
    // Units of 16 rows in registers at a time, while as many more are loading. Only plain SwiGLU, which has
    // no constants, has registers for two.
    constexpr int kUnits = std::is_empty_v<PartialsAt> ? 2 : 1;
    const int chunk = Sink::thread() % 8;
    const int column = sink.first_column(tile) + chunk * 8;
    const int own_row = Sink::thread() / 8;  // Of a unit.
    const int row = tile.first_row + own_row;
    // This thread has a row in the units that start before this. Past the width, its accumulators and inputs
    // are zeros.
    const int end = column < job_.width ? tile.rows - own_row : 0;
    Cursor gate(job_.gate, row, column), up(job_.up, row, column), weight(job_.weights, row, 0);
    Cursor d_gate(job_.d_gate, row, column), d_up(job_.d_up, row, column),
        intermediate(job_.intermediate, row, column);
    Cursor dot(job_.dots, row, column / kDotColumns);
    cuda::std::array<gpu::DerivativeInputs, kUnits> next;
    const auto fetch = [&](int first) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        gate.load(first + i * kRowUnit < end, next[i].gate);
        up.load(first + i * kRowUnit < end, next[i].up);
        weight.load(first + i * kRowUnit < end, next[i].weight);
      }
    };
    fetch(0);
    std::byte* subtile = nullptr;
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kUnits * kRowUnit) {
      if (first % kSubtileRows == 0) {
        // Every thread passed the last barrier after its reads of the subtile before last, which this one
        // replaces.
        subtile = sink.next_subtile();
        Sink::stage_subtile_at(acc, first, subtile);
        sink.sync();
      }
      const auto inputs = next;
      fetch(first + kUnits * kRowUnit);
      const std::byte* grads =
          subtile + Sink::swizzled(own_row, chunk) + first % kSubtileRows * Sink::kRowBytes;
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        const auto grad = *reinterpret_cast<const uint4*>(grads + i * kRowUnit * Sink::kRowBytes);
        const gpu::DerivativeOutputs found = gpu::derive<Sink::kOut>(partials_at, grad, inputs[i], 8);
        const bool wanted = first + i * kRowUnit < end;
        d_gate.store(wanted, found.d_gate);
        d_up.store(wanted, found.d_up);
        intermediate.store(wanted, found.intermediate);
        dot.store(wanted && chunk == 0, found.dot);
      }
    }
  }

  const Derivative& job_;
};

}  // namespace tokenyard::sm90
