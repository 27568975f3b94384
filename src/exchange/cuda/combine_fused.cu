// A small, uncompressed combine as one kernel. A call of a few tokens first tries packets.
#include <algorithm>

#include "exchange/cuda/combine_packets.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 20;
constexpr int kRounds = 10;

struct FusedArgs {
  SumPackets packets;
  bool tries_packets;
  CombineArgs sums;
};

// All weights are pushed, so their flag need not wait for them. Returns their number.
__device__ Tag publish_weights(const CombineCall& call, bool announces) {
  const Tag number = next_weight_call(call.at);
  // Every block writes the same, and reads it after a barrier.
  if (threadIdx.x == 0) call.at.state->weight_call = number;
  if (announces) announce_weights(call, number, lane_index(), kWarp);
  const WarpShare share(warp_index(), static_cast<int>(blockDim.x) / kWarp);
  publish_own_weights(call, number, static_cast<int>(share.first) * kWarp + lane_index(),
                      share.stride * kWarp);
  return number;
}

template <DType kType, bool kExtras>
__global__ void __launch_bounds__(kWarps* kWarp, 1) combine_fused(const __grid_constant__ FusedArgs args) {
  if (!kHasTma) return;
  const CombineCall& call = args.sums.call;
  await_previous_kernel();
  FusedCall steps(call.at, kInbox, call.info);
  const bool weighs = kExtras && call.source_weights;
  Tag weight_call = 0;
  if ((args.tries_packets || weighs) && steps.go_on_if(true)) {
    const bool announces = starts_last(call.at);
    if (weighs) weight_call = publish_weights(call, announces);
    if (args.tries_packets && PacketCombine<kType, kExtras>(call, args.packets, steps, announces).run())
      return;
  }
  RowSummer<kType, Format::kPlain, true, kExtras> summer(call, args.sums.plan);
  if (steps.open() && (!weighs || steps.await(AllWeightsPublished{call.at, weight_call})))
    send_sums(args.sums, summer);
  steps.announce_sent();
  const bool met = steps.meet();
  if (weighs && met && FusedCall::leads()) call.at.own().control().weight_calls = weight_call;
  receive_sums(args.sums, summer, !met);
  steps.finish();
}

// Without the extras, then with.
const Kernel<FusedArgs> kBFloat16Kernels[2]{Kernel(combine_fused<DType::kBFloat16, false>),
                                            Kernel(combine_fused<DType::kBFloat16, true>)};
const Kernel<FusedArgs> kFloat16Kernels[2]{Kernel(combine_fused<DType::kFloat16, false>),
                                           Kernel(combine_fused<DType::kFloat16, true>)};

}  // namespace

bool fused(const Queue& queue, const CombineCall& call, int blocks) {
  if (call.format != Format::kPlain || !moves_vectors(call, false)) return false;
  if (call.source_weights && !pushes_all_weights(call)) return false;
  const SumPackets packets(call);
  const bool tries_packets = packets.takes(call);
  if (tries_packets)
    blocks = blocks_for_packets(blocks, std::max(call.capacity, call.tokens), call.wire_bytes);
  if (!may_poll_from(blocks, call.at)) return false;
  const int warp_bytes = SumPlan::bytes_per_warp(true, true);
  const int warps = std::min(kWarps, (queue.shared_bytes - kStaticSharedBytes) / warp_bytes);
  (call.y.dtype == DType::kBFloat16 ? kBFloat16Kernels : kFloat16Kernels)[call.has_extras() ? 1 : 0].launch(
      queue, {blocks, warps * kWarp, warps * warp_bytes},
      {packets, tries_packets, {{warps, true, L2Policy::kEvictFirst, true}, kRounds, call}});
  return true;
}

}  // namespace tokenyard::gpu
