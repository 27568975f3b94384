// A small, uncompressed combine as one kernel.
#include "exchange/cuda/combine.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kCombineWarps = 20;
constexpr int kRounds = 10;

template <DType kType, bool kExtras>
__global__ void __launch_bounds__(kCombineWarps* kWarp, 1)
    combine_whole(const __grid_constant__ CombineArgs args) {
  RowSummer<kType, Format::kPlain, true, kExtras> summer(args.call, args.plan);
  await_previous_kernel();
  WholeCall steps(args.call.at, kInbox, args.call.intent);
  if (steps.open()) send_sums(args, summer);
  steps.announce_sent();
  receive_sums(args, summer, !steps.meet());
  steps.finish();
}

// Without the extras, then with.
const Kernel<CombineArgs> kWholeBFloat16[2]{Kernel(combine_whole<DType::kBFloat16, false>),
                                            Kernel(combine_whole<DType::kBFloat16, true>)};
const Kernel<CombineArgs> kWholeFloat16[2]{Kernel(combine_whole<DType::kFloat16, false>),
                                           Kernel(combine_whole<DType::kFloat16, true>)};

}  // namespace

bool whole(const Queue& queue, const CombineCall& call, int blocks) {
  if (call.weighed || call.format != Format::kPlain || !moves_vectors(call, false)) return false;
  const int warps = std::min(kCombineWarps, queue.shared_bytes / SumPlan::bytes_per_warp(true));
  (call.y.dtype == DType::kBFloat16 ? kWholeBFloat16 : kWholeFloat16)[call.has_extras() ? 1 : 0].launch(
      queue, {blocks, warps * kWarp, warps * SumPlan::bytes_per_warp(true)},
      {{warps, true, Keep::kBriefly}, kRounds, call});
  return true;
}

}  // namespace tokenyard::gpu
