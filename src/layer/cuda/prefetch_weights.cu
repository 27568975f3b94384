// Has L2 fetch pieces of a rank's first experts. They are spread out, so that memory stays busy while a GEMM
// reads them from L2.
#include <algorithm>
#include <cmath>

#include "core/cuda/device.cuh"
#include "gemm/common/alignment.h"
#include "layer/overlap.h"

namespace tokenyard::gpu {
namespace {

// One SM cannot ask for lines as fast as memory delivers them.
constexpr int kBlocks = 32;
constexpr int kPieceBytes = 8192;

// About half of Hopper's L2, which keeps a line in both of its halves if both read it.
constexpr std::int64_t kL2Bytes = std::int64_t{24} << 20;

// The pieces lie among this many times their bytes. Further on, L2 would drop them before the GEMM came.
constexpr int kSpread = 2;

struct PrefetchArgs {
  const std::byte* first;
  std::int64_t expert_step, piece_step;
  int experts, pieces;
};

__global__ void __launch_bounds__(kWarp) prefetch_to_l2(const __grid_constant__ PrefetchArgs args) {
  await_previous_kernel();
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  const int blocks = static_cast<int>(gridDim.x);
  for (int piece = lane_index() * blocks + static_cast<int>(blockIdx.x); piece < args.pieces;
       piece += kWarp * blocks) {
    const std::byte* from =
        args.first + piece % args.experts * args.expert_step + piece / args.experts * args.piece_step;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPieceBytes));
  }
#endif
}

const Kernel kPrefetch(prefetch_to_l2);

}  // namespace

void prefetch_weights(const Tensor& stack, std::int64_t slots, int neighbours, const Context& context) {
  const Queue queue(stack.device, context);
  if (!queue.hopper || !is_aligned_along(stack, 2)) return;
  const std::int64_t size = size_of(stack.dtype), bytes = kL2Bytes / neighbours;
  const std::int64_t experts =
      std::min(ceil_div(kSpread * bytes, stack.shape[1] * stack.shape[2] * size), stack.shape[0]);
  // With few slots, an expert may well not be chosen.
  const double chosen = -std::expm1(-static_cast<double>(slots) / static_cast<double>(stack.shape[0]));
  const std::int64_t room = (stack.shape[1] - 1) * stack.strides[1] * size / kPieceBytes;
  const std::int64_t each =
      std::min(std::lround(chosen * static_cast<double>(bytes)) / kPieceBytes / experts, room);
  if (each <= 0) return;
  kPrefetch.launch(queue, {std::min(kBlocks, queue.sms), kWarp},
                   {stack.as<std::byte>(), stack.strides[0] * size, room / each * kPieceBytes,
                    static_cast<int>(experts), static_cast<int>(each * experts)});
}

}  // namespace tokenyard::gpu
