// A small, uncompressed combine as one kernel.
#include "exchange/cuda/combine.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 20;
constexpr int kRounds = 10;

template <DType kType, bool kExtras>
__global__ void __launch_bounds__(kWarps* kWarp, 1) combine_fused(const __grid_constant__ CombineArgs args) {
  RowSummer<kType, Format::kPlain, true, kExtras> summer(args.call, args.plan);
  await_previous_kernel();
  FusedCall steps(args.call.at, kInbox, args.call.info);
  if (steps.open()) send_sums(args, summer);
  steps.announce_sent();
  receive_sums(args, summer, !steps.meet());
  steps.finish();
}

// Without the extras, then with.
const Kernel<CombineArgs> kBFloat16Kernels[2]{Kernel(combine_fused<DType::kBFloat16, false>),
                                              Kernel(combine_fused<DType::kBFloat16, true>)};
const Kernel<CombineArgs> kFloat16Kernels[2]{Kernel(combine_fused<DType::kFloat16, false>),
                                             Kernel(combine_fused<DType::kFloat16, true>)};

}  // namespace

bool fused(const Queue& queue, const CombineCall& call, int blocks) {
  if (call.source_weights || call.format != Format::kPlain || !moves_vectors(call, false)) return false;
  const int warps = std::min(kWarps, queue.shared_bytes / SumPlan::bytes_per_warp(true));
  (call.y.dtype == DType::kBFloat16 ? kBFloat16Kernels : kFloat16Kernels)[call.has_extras() ? 1 : 0].launch(
      queue, {blocks, warps * kWarp, warps * SumPlan::bytes_per_warp(true)},
      {{warps, true, L2Policy::kEvictFirst}, kRounds, call});
  return true;
}

}  // namespace tokenyard::gpu
