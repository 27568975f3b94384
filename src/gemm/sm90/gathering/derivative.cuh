// The activation's derivative reads and writes five times as much as its GEMM's result, and the tensor
// cores would stand idle meanwhile. So the consumers only hand their results over, and a further
// warpgroup works on them during the next tile's main loop.
//
// Each consumer has a buffer for one half of its tile, and two of that warpgroup's warps to itself. The other
// half waits in the consumer's registers.
#pragma once

#include "gemm/sm90/gathering/producers.cuh"
// After that, which configures CuTe.
#include "gemm/sm90/epilogue/derivative.cuh"

namespace tokenyard::sm90 {

// One consumer's buffer.
class Handover {
 public:
  static constexpr int kReaders = kWarpgroup / kGathering.consumers;
  static constexpr int kBytes = kGathering.max_rows * kLineBytes;
  static_assert(kBytes * kGathering.consumers == kGathering.staging_bytes);

  // Where its values belong. No rows end the kernel.
  struct alignas(16) Place {
    RowSpan rows;
    int column;
  };

  __device__ Handover(const GemmArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  __device__ std::byte* lines() const { return storage().buffers + consumer_ * kBytes; }
  __device__ Place& place() const {
    return reinterpret_cast<Place*>(storage().buffers + args_.first_scales)[consumer_];
  }

  __device__ void await_empty() const { gpu::sync_threads(1 + 2 * consumer_, kThreads); }
  __device__ void mark_empty() const { gpu::arrive_threads(1 + 2 * consumer_, kThreads); }
  __device__ void await_full() const { gpu::sync_threads(2 + 2 * consumer_, kThreads); }
  __device__ void mark_full() const { gpu::arrive_threads(2 + 2 * consumer_, kThreads); }

 private:
  static constexpr int kThreads = kWarpgroup + kReaders;
  const GemmArgs& args_;
  int consumer_;
};

template <DType kType, class Loop>
__device__ __forceinline__ void multiply_and_hand_over(const GemmArgs& args, int consumer) {
  constexpr int kPairs = Loop::kTile.max_rows / 4;
  const Handover buffer(args, consumer);
  std::uint32_t pairs[kPairs] = {};
  Handover::Place place{};
  const auto take = [&](const typename Loop::Half::Acc& half) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = gpu::pack<kType>(half[2 * i], half[2 * i + 1]);
  };
  const auto hand_over = [&] {
    const int lane = gpu::lane_index();
    const int thread = static_cast<int>(threadIdx.x) % kWarpgroup;
    std::byte* own =
        buffer.lines() + gpu::swizzled(lane / 16 * 8 + lane % 8, thread / gpu::kWarp * 2 + lane / 8 % 2);
    buffer.await_empty();
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i)
      cute::SM90_U16x8_STSM_T::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
                                    *reinterpret_cast<cute::uint128_t*>(own + i * kRowUnit * kLineBytes));
    buffer.place() = place;
    buffer.mark_full();
  };

  gpu::await_previous_kernel();
  Pipeline pipeline(args);
  const Loop loop(args, consumer);
  typename Loop::Acc acc = {};
  for (;;) {
    pipeline.await_full();
    const Tile tile = tma::uniform(pipeline.tile());
    if (tile.rows == 0) break;
    const int handover_step = place.rows.count > 0 ? args.k_steps / 2 : -1;
    loop.multiply(pipeline, tile, acc, [&](int step) {
      if (step == handover_step) hand_over();
    });
    place = {{tile.first_row, tile.rows}, tile.column * Loop::kTile.weights + consumer * 2 * kWgmmaM};
    take(acc[0]);
    hand_over();
    place.column += kWgmmaM;
    take(acc[1]);
  }
  if (place.rows.count > 0) hand_over();
  place = {};
  hand_over();
}

// Eight lanes take a row, as derive() needs.
template <DType kType, class PartialsAt>
__device__ __forceinline__ void differentiate_half(const Derivative& job, const Handover& buffer,
                                                   const Handover::Place& place, PartialsAt partials_at) {
  constexpr int kRowsAtOnce = Handover::kReaders / 8;
  constexpr int kUnits = std::is_empty_v<PartialsAt> ? 2 : 1;
  const int thread = static_cast<int>(threadIdx.x) % Handover::kReaders;
  const int chunk = thread % 8;
  const int own_row = thread / 8;
  const int column = place.column + chunk * 8;
  const int row = place.rows.start + own_row;
  const int end = column < job.width ? place.rows.count - own_row : 0;
  for (int ahead = thread; ahead < place.rows.count; ahead += Handover::kReaders) {
    gpu::prefetch_to_l2(job.gate.row(place.rows.start + ahead).from(place.column).data);
    if (job.up) gpu::prefetch_to_l2(job.up.row(place.rows.start + ahead).from(place.column).data);
  }
  using Own = Cursor<kRowsAtOnce>;
  Own gate(job.gate, row, column), up(job.up, row, column), weight(job.weights, row, 0);
  Own d_gate(job.d_gate, row, column), d_up(job.d_up, row, column),
      intermediate(job.intermediate, row, column);
  Own dot(job.dots, row, column / kDotColumns);
  cuda::std::array<gpu::DerivativeInputs, kUnits> next;
  const auto fetch = [&](int first, int i) {
    gate.load(first < end, next[i].gate);
    up.load(first < end, next[i].up);
    weight.load(first < end, next[i].weight);
  };
#pragma unroll
  for (int i = 0; i < kUnits; ++i) fetch(i * kRowsAtOnce, i);
  const std::byte* grads = buffer.lines() + gpu::swizzled(own_row, chunk);
#pragma unroll 1
  for (int top = 0; top < place.rows.count; top += kUnits * kRowsAtOnce) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int first = top + i * kRowsAtOnce;
      const gpu::DerivativeInputs inputs = next[i];
      fetch(first + kUnits * kRowsAtOnce, i);
      const auto grad = *reinterpret_cast<const uint4*>(grads + first * kLineBytes);
      const gpu::DerivativeOutputs found = gpu::derive<kType>(partials_at, grad, inputs, 8);
      d_gate.store(first < end, found.d_gate);
      d_up.store(first < end, found.d_up);
      intermediate.store(first < end, found.intermediate);
      dot.store(first < end && chunk == 0, found.dot);
    }
  }
}

template <DType kType>
__device__ __forceinline__ void differentiate_handed_over(const TrainingArgs& args, int consumer) {
  const Derivative& job = args.derivative;
  const Handover buffer(args, consumer);
  gpu::await_previous_kernel();
  for (;;) {
    buffer.mark_empty();
    buffer.await_full();
    const Handover::Place place = buffer.place();
    if (place.rows.count == 0) break;
    if (place.column >= job.width) continue;
    gpu::with_partials(job.activation,
                       [&](auto partials_at) { differentiate_half<kType>(job, buffer, place, partials_at); });
  }
}

template <DType kType>
__global__ void __launch_bounds__(kGatheringDerivativeThreads, 1)
    gathering_derivative(const __grid_constant__ TrainingArgs args) {
  using Loop = LoopGathering<kType, WeightLayout::kTransposed>;
  const int warp = gpu::warp_index();
  const int warpgroup = warp * gpu::kWarp / kWarpgroup;
  Producers<Loop> producers(args, warp);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    producers.run();
  } else if (warpgroup <= Loop::kTile.consumers) {
    cutlass::arch::warpgroup_reg_alloc<Loop::kConsumerRegisters>();
    multiply_and_hand_over<kType, Loop>(args, warpgroup - 1);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<96>();
    differentiate_handed_over<kType>(args, warp * gpu::kWarp % kWarpgroup / Handover::kReaders);
  }
}

}  // namespace tokenyard::sm90
